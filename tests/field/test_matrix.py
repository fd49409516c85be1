"""Ways in which kernel caches fail their users, and the test of each for each adapter.

W: a wrong kernel. N: a needless compile. B: the cache breaks the job.
"""

import importlib

import pytest
from field_harness import ADAPTERS, ON_CUTE, adapters_of


class No(str):
    """Why a case cannot arise with an adapter."""


def case(label, words, test=None, **others):
    """`test`, in this folder, covers the adapters that it runs for. `others` cover the rest."""
    if test:
        test = f"{FILES[label[0]]}.test_{test}"
        others = dict.fromkeys(adapters_of(find(test)), test) | others
    return pytest.param(others, id=f"{label} {words}")


def find(test):
    module, *names = test.split(".")
    found = importlib.import_module(module)
    for name in names:
        found = getattr(found, name)
    return found


def but(*covered, why):
    return {adapter: No(why) for adapter in ADAPTERS if adapter not in covered}


FILES = {"W": "test_wrong_kernel", "N": "test_needless_compile", "B": "test_job_goes_on"}
SWAPPED = "test_never_stale.test_a_swapped_compiler_or_flag_is_a_miss_that_names_it"
TILELANG = "test_tilelang_staleness.test_"
TRITON_TUNING = "test_tuning.TestTriton.test_"
NO_HOST_CODE = No("its entries hold GPU code, and Triton builds stubs for the baseline CPU")

# fmt: off
CASES = [
    case("W1", "a helper in another file is edited", "an_edited_helper"),
    case("W2", "a module's attribute is edited", "an_edited_attribute_of_a_module"),
    case("W3", "a variable changes", "a_variable_read_on_import_or_by_the_kernel"),
    case("W4", "two functions share a name",
         "closures_and_modules_with_one_name_each_run_their_own_code"),
    case("W5", "arguments are equal but not the same", "arguments_that_compare_equal"),
    case("W6", "hosts differ in their GPU", "another_gpu",
         tilelang="test_tilelang."
                  "test_a_host_without_the_gpu_compiles_for_the_target_and_launches_nothing"),
    case("W6", "hosts differ in their CPU",
         "an_older_cpu_gets_no_code_that_was_made_for_this_one",
         triton=NO_HOST_CODE, helion=NO_HOST_CODE),
    case("W7", "a flag is set by a variable", "a_flag_in_a_variable_is_a_miss_that_names_it",
         bytes=SWAPPED),
    case("W7", "the library is patched", "a_library_that_moves_hits_and_one_that_is_patched_misses",
         bytes="test_never_stale.test_an_edit_is_seen_and_a_move_is_not",
         tilelang=TILELANG + "tilelangs_own_headers_and_library_count"),
    case("W7", "ptxas or nvcc is swapped", "another_ptxas_is_a_miss_that_names_it",
         bytes=SWAPPED, tilelang=TILELANG + "ptxas_and_the_headers_of_cutlass_count",
         **dict.fromkeys(["quack", "flash_attention"], "test_wrong_kernel."
                         "test_with_a_ptxas_of_the_users_no_entry_is_served"),
         **dict.fromkeys(["jit_cache", "cute", "cute_jax"], No("the DSL has ptxas built in"))),
    case("W8", "a file is edited after its import",
         "a_file_edited_after_its_import_poisons_nothing"),
    case("W8", "a constant is reassigned",
         "a_constant_reassigned_between_two_calls_poisons_nothing"),
    case("W9", "two loaded objects export one symbol",
         "closures_and_modules_with_one_name_each_run_their_own_code",
         bytes=No("bytes are not loaded"),
         cute_jax=No("JAX loads the modules, which are byte for byte those of a fresh compile"),
         triton="test_triton.test_stubs_are_built_once_and_each_runs_its_own_code",
         helion=No("it loads no host code but Triton's stubs, and each cubin is its own module")),
    case("W10", "a notebook redefines the kernel", "a_notebook_redefines_the_kernel"),
    case("W11", "an included header changes",
         bytes="test_never_stale.test_an_edit_is_seen_and_a_move_is_not",
         tilelang=TILELANG + "a_header_counts_through_others_but_not_by_its_place",
         **but("bytes", "tilelang", why="its kernels include no headers")),
    case("W11", "a postproc callback is registered",
         tilelang=TILELANG + "a_callback_counts_by_what_it_is_and_reads_but_not_by_its_state",
         **but("tilelang", why="only TileLang has such callbacks")),
    case("W12", "a hit is called like a fresh kernel",
         "a_hit_takes_and_checks_arguments_as_a_fresh_kernel_does",
         bytes="test_decorator.test_a_codec_stores_anything",
         cute_jax="test_libraries.test_cutlass_call_is_persistent_and_byte_for_byte_the_same",
         tilelang="test_tilelang.test_jit_is_cached_in_both_styles_with_sizes_left_open",
         **dict.fromkeys(["triton", "helion"], "test_triton_gpu.test_kernels")),

    case("N1", "a later run asks again", "a_later_run_compiles_nothing"),
    case("N2", "comments are added and lines move", "comments_and_moved_lines"),
    case("N2", "another kernel is edited", "an_edit_to_another_kernel_in_the_same_file",
         bytes="test_never_stale.test_comments_moves_and_other_files_cost_no_compile"),
    case("N3", "the checkout and the cache move", "the_checkout_the_cache_and_the_home_move"),
    case("N3", "the environment moves, with another hash seed",
         **dict.fromkeys([*ON_CUTE, "cute_jax", "triton", "helion"], "test_wrong_kernel."
                         "test_a_library_that_moves_hits_and_one_that_is_patched_misses"),
         bytes="test_never_stale.test_a_changed_value_is_seen_and_an_unchanged_one_hits",
         tilelang=TILELANG + "tilelangs_own_headers_and_library_count"),
    case("N4", "equal arguments are spelled differently",
         "equal_arguments_however_they_are_spelled"),
    case("N5", "an argument is a live object",
         "a_live_argument_is_named_once_or_stays_out_of_the_key"),
    case("N6", "warm-up missed a shape",
         "a_shape_that_warm_up_missed_raises_or_warns_and_is_named"),
    case("N7", "ranks tune one kernel", "ranks_each_search_unless_the_kernel_is_named",
         quack="test_tuning.test_quacks_autotuner_shares_the_mechanism",
         triton=TRITON_TUNING + "where_asked_one_rank_tunes_and_all_use_its_winner",
         tilelang="test_tilelang_tuning.test_a_job_of_several_ranks_shares_only_what_is_named",
         **but("helion", "quack", "triton", "tilelang", why="it has no autotuner")),

    case("B1", "many want one kernel", "racing_processes_and_their_threads_compile_once"),
    case("B2", "the compiling process forks and is killed",
         "a_waiter_takes_over_from_a_killed_holder_whose_child_lives_on"),
    case("B2", "it is stopped", "a_waiter_outlasts_a_stopped_holder_and_still_stores"),
    case("B3", "an entry is damaged", "one_compile_repairs_each_kind_of_damage"),
    case("B4", "the disk is full", "a_full_disk"),
    case("B4", "the folder is read-only", "a_read_only_folder"),
    case("B4", "the folder is a file", "a_folder_that_is_a_file"),
    case("B4", "the folder is deleted", "a_folder_deleted_during_the_run"),
    case("B5", "locks are refused", "a_file_system_without_locks"),
    case("B5", "file handles go stale", "stale_file_handles"),
    case("B6", "the user has no name or home", "a_user_with_no_name_and_no_home"),
    case("B6", "folders are noexec", "the_cache_and_the_temporary_folder_are_noexec"),
    case("B7", "a group shares the folder", "a_group_shares_a_setgid_folder"),
    case("B7", "root built the image", "an_image_built_as_root_hits_for_another_user"),
    case("B8", "the compile raises", "a_compile_that_raises_leaves_no_entry_and_no_lock"),
    case("B9", "the cache is at its limits",
         "trimming_keeps_both_limits_and_harms_no_loaded_kernel"),
    case("B10", "the remote fails", "a_remote_that"),
    case("B11", "a stranger made the folder", "a_strangers_world_writable_folder_is_not_used"),
]
# fmt: on


@pytest.mark.parametrize("cells", CASES)
def test_each_adapter_has_a_test_or_a_reason(cells):
    assert cells.keys() == ADAPTERS.keys()
    for adapter, cell in cells.items():
        assert cell if isinstance(cell, No) else adapter in adapters_of(find(cell))


def test_each_adapter_is_a_column():
    from kernelcache._runtime.libraries import HOOKED_AFTER

    assert HOOKED_AFTER.keys() <= ADAPTERS.keys()
