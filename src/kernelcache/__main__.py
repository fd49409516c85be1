"""`python -m kernelcache`."""

from kernelcache._cli import main

if __name__ == "__main__":
    main(prog_name="kernelcache")
