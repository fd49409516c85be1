import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[1])
def doubling(n):
    @T.prim_func
    def double(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(n):
                out[i] = x[i] * 2

    return double
