// Does the work of `search_64_bins` in splits.cu for columns of up to 256 bins. It takes as long to compile as all of
// that file, so it is a program of its own, which compiles beside that one.

extern "C" __global__ void __launch_bounds__(32 * SEARCH_WARPS, 4)
    search_256_bins(SEARCH_PARAMETERS, const int* indexes, i64 count, i64 is_last) {
  search_broad<8>(SEARCH_ARGUMENTS, indexes, count, is_last);
}
