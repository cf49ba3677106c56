// Finds each node's best numeric split, with the same results as the CPU twin, cpu/tree/splits.py.
//
// The search kernels read `histograms` (histograms, layers, total_bins), get each pair's heavier sibling by
// subtraction, and write `candidates` (batch nodes, columns). A warp takes one sibling pair and one column, or a single
// thread does if the column has few bins. `choose_splits` then picks among the columns, with one block for each node.

#define SEARCH_PARAMETERS                                                                                        \
  const Tree *shared_tree, Node *nodes, i64 first_histogram, Sums *histograms, i64 layers, i64 total_bins,       \
      const int *columns, i64 column_count, const int *positions, const int *bin_offsets, const int *bin_counts, \
      const u8 *is_categorical, const i64 *constraints, Candidate *candidates
#define SEARCH_ARGUMENTS                                                                                 \
  shared_tree, nodes, first_histogram, histograms, layers, total_bins, columns, column_count, positions, \
      bin_offsets, bin_counts, is_categorical, constraints, candidates

// One column's histogram in shared memory. A gap after each lane's bins keeps the lanes on different banks.
template <int BINS_PER_LANE>
struct StagedColumn {
  Sums padded[32 * BINS_PER_LANE + 32];

  __device__ Sums& operator[](int bin) { return padded[bin + bin / BINS_PER_LANE]; }

  // Returns the sum of the non-missing bins before this lane's, and sets `all` to the sum of all bins.
  __device__ Sums before_lane(Sums& all) {
    int lane = threadIdx.x & 31;
    Sums lane_sums = {0, 0};
#pragma unroll
    for (int each = 0; each < BINS_PER_LANE; each++) lane_sums = lane_sums + (*this)[lane * BINS_PER_LANE + each];
    Sums through = {warp_inclusive_sum(lane_sums.gradients), warp_inclusive_sum(lane_sums.hessians)};
    all = {__shfl_sync(ALL_LANES, through.gradients, 31), __shfl_sync(ALL_LANES, through.hessians, 31)};
    return through - lane_sums - padded[0];
  }
};

// Returns a mask of this lane's splits that leave enough rows on both sides. A split's bit is 2 x its bin within the
// lane, plus 1 if missing values go left.
template <int BINS_PER_LANE>
__device__ inline u32 splits_with_enough_rows(StagedColumn<BINS_PER_LANE>& counts, i64 min_rows) {
  Sums all, values = counts.before_lane(all);
  u32 allowed = 0;
  for (int each = 0; each < BINS_PER_LANE; each++) {
    values = values + counts[(threadIdx.x & 31) * BINS_PER_LANE + each];
    for (int side = 0; side < 2; side++) {
      i64 left = values.gradients + side * counts[0].gradients;
      allowed |= (min(left, all.gradients - left) >= min_rows) << (2 * each + side);
    }
  }
  return allowed;
}

// Finds one node's best split on one column, using a warp. Ties go to the lowest bin, then to missing values on the
// right. Each lane scores its split with the highest float32 bound, and then any other whose bound reaches the warp's
// best score. So the result is the same as if all were scored.
template <int BINS_PER_LANE>
__device__ inline void search_staged(StagedColumn<BINS_PER_LANE>& sums, int bins, u32 allowed, bool counts_rows,
                                     const Tree& tree, const ScoreBound& bound, int direction, Candidate& out) {
  int lane = threadIdx.x & 31, first_bin = lane * BINS_PER_LANE;
  Sums all, before = sums.before_lane(all), missing = sums[0], best_left = {0, 0};
  float bounds[2 * BINS_PER_LANE] = {}, highest = 0;
  u32 unscored = 0;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (side && !missing.hessians) break;
    Sums left = side ? before + missing : before;
#pragma unroll
    for (int each = 0; each < BINS_PER_LANE; each++) {
      Sums bin_sums = sums[first_bin + each];
      left = left + bin_sums;
      int split = 2 * each + side;
      bool is_new = bin_sums.gradients || bin_sums.hessians || counts_rows || !(first_bin + each);
      // This is a mask, because a branch would serialise the bins.
      int kept_bits = -(is_new & (first_bin + each < bins - 1) & (allowed >> split));
      bounds[split] = __int_as_float(__float_as_int(bound(left, all)) & kept_bits);
      if (bounds[split] > highest) highest = bounds[split], unscored = 1 << split;
    }
  }
  Best lane_best = {0.0, 2 * first_bin};
  i64 best_bits;
  for (u32 scored = 0;;) {
    for (scored |= unscored; unscored; unscored &= unscored - 1) {
      int key = 2 * first_bin + __ffs(unscored) - 1;
      Sums left = key & 1 ? before + missing : before;
#pragma unroll
      for (int each = 0; each < BINS_PER_LANE; each++)
        if (first_bin + each <= (key >> 1)) left = left + sums[first_bin + each];
      double score = children_score(left, all, tree);
      bool is_better = score > lane_best.score || (key < lane_best.key && score == lane_best.score);
      if (is_better && !(key > 1 && goes_wrong_way(direction, left, all, tree)))
        lane_best = {score, key}, best_left = left;
    }
    best_bits = warp_highest_bits(lane_best.score);
    float to_reach = fmaxf(__double2float_rd(__longlong_as_double(best_bits)), MIN_NORMAL);
#pragma unroll
    for (int split = 0; split < 2 * BINS_PER_LANE; split++) unscored |= (bounds[split] >= to_reach) << split;
    unscored &= ~scored;
    if (!__any_sync(ALL_LANES, unscored)) break;
  }
  if (__ffs(__ballot_sync(ALL_LANES, __double_as_longlong(lane_best.score) == best_bits)) - 1 != lane) return;
  out.score = lane_best.score, out.left_gradients = best_left.gradients, out.left_hessians = best_left.hessians;
  out.last_left_bin = lane_best.key >> 1;
  out.missing_goes_left = missing.hessians ? lane_best.key & 1 : best_left.hessians > all.hessians - best_left.hessians;
}

// Uses one warp for each item and column. It subtracts histograms for every column, and searches the numeric ones.
template <int BINS_PER_LANE>
__device__ __forceinline__ void search_broad(SEARCH_PARAMETERS, const int* indexes, i64 count, i64 is_last) {
  __shared__ StagedColumn<BINS_PER_LANE> staged_by_warp[SEARCH_WARPS][2];
  StagedColumn<BINS_PER_LANE>* staged = staged_by_warp[threadIdx.x >> 5];
  const Tree tree = *shared_tree;
  u32 part = blockIdx.x * SEARCH_WARPS + (threadIdx.x >> 5);
  int pair = part / (u32)count, lane = threadIdx.x & 31, members = tree.members;
  if (pair >= batch_items(&tree)) return;
  int index = indexes[part - pair * count], column = columns[index], bins = bin_counts[column];
  int built = built_node(&tree, nodes, first_histogram, pair) - tree.batch_first;
  i64 parent_histogram = members > 1 ? nodes[tree.batch_first + (built ^ 1)].histogram : 0;
  bool is_numeric = !is_categorical[column];
  u32 sampled = 0;
  for (int member = 0; member < members; member++)
    sampled |= is_sampled(tree, nodes[tree.batch_first + (built ^ member)], positions[index]) << member;
  if (!shares_group(constraints, tree, nodes, tree.batch_first + built, column)) sampled = 0;
  int direction = direction_of(constraints, tree, column);

  u32 allowed = ALL_LANES;  // the built node's 16 bits, then its sibling's
  for (int layer = layers - 1; layer >= 0; layer--) {
    const Sums* built_sums =
        histograms + ((first_histogram + pair) * layers + layer) * total_bins + bin_offsets[column];
    Sums* parent_sums = histograms + (parent_histogram * layers + layer) * total_bins + bin_offsets[column];
    Sums loaded[BINS_PER_LANE] = {}, parent[BINS_PER_LANE] = {};
#pragma unroll
    for (int each = 0; each < BINS_PER_LANE; each++) {
      int bin = 32 * each + lane;
      if (bin < bins) loaded[each] = built_sums[bin];
      if (bin < bins && members > 1) parent[each] = parent_sums[bin];
    }
    __syncwarp();
#pragma unroll
    for (int each = 0; each < BINS_PER_LANE; each++) {
      int bin = 32 * each + lane;
      Sums sibling = parent[each] - loaded[each];
      staged[0][bin] = loaded[each], staged[1][bin] = sibling;
      if (bin < bins && members > 1 && !(is_last && is_numeric)) parent_sums[bin] = sibling;
    }
    __syncwarp();
    if (layer && is_numeric)
      allowed = splits_with_enough_rows(staged[0], tree.min_rows) |
                (splits_with_enough_rows(staged[1], tree.min_rows) << 16);
  }
  const ScoreBound bound(tree);
#pragma unroll 1
  for (int member = 0; member < members && is_numeric; member++) {
    Candidate& out = candidates[(built ^ member) * column_count + index];
    if ((sampled >> member) & 1)
      search_staged(staged[member], bins, allowed >> (16 * member), layers > 1, tree, bound, direction, out);
    else if (!lane) out.score = 0;
  }
}

// Searches columns of up to 64 bins. The kernel for longer ones is in long_splits.cu.
extern "C" __global__ void __launch_bounds__(32 * SEARCH_WARPS, 4)
    search_64_bins(SEARCH_PARAMETERS, const int* indexes, i64 count, i64 is_last) {
  search_broad<2>(SEARCH_ARGUMENTS, indexes, count, is_last);
}

// Does the work of `search_staged` in a single thread. `counts` is null if rows are not counted.
__device__ inline void search_alone(const Sums* sums, const Sums* counts, int bins, Sums all, const Tree& tree,
                                    int direction, Candidate& out) {
  Sums missing = sums[0], values = {0, 0}, best_left = {0, 0};
  i64 rows = 0, value_rows = 0;
  for (int bin = 0; counts && bin < bins; bin++) rows += counts[bin].gradients;
  Best best = {0.0, 0};
  for (int last = 0; last < bins - 1; last++) {
    if (last) values = values + sums[last], value_rows += counts ? counts[last].gradients : 0;
    for (int side = 0; side < 1 + (missing.hessians > 0); side++) {
      i64 left_rows = value_rows + (counts && side ? counts[0].gradients : 0);
      if (counts && min(left_rows, rows - left_rows) < tree.min_rows) continue;
      Sums left = side ? values + missing : values;
      double score = children_score(left, all, tree);
      if (score > best.score && !(last && goes_wrong_way(direction, left, all, tree)))
        best = {score, 2 * last + side}, best_left = left;
    }
  }
  out.score = best.score, out.left_gradients = best_left.gradients, out.left_hessians = best_left.hessians;
  out.last_left_bin = best.key >> 1;
  out.missing_goes_left = missing.hessians ? best.key & 1 : best_left.hessians > all.hessians - best_left.hessians;
}

// Searches numeric columns with so few bins that a warp would mostly idle, with one thread for each item and column.
extern "C" __global__ void __launch_bounds__(32 * SEARCH_WARPS, 4)
    search_narrow(SEARCH_PARAMETERS, const int* indexes, i64 count) {
  const Tree tree = *shared_tree;
  int item = first_thread_item() / count;
  if (item >= batch_items(&tree)) return;
  int index = indexes[first_thread_item() - item * count], column = columns[index], bins = bin_counts[column];
  const Sums* built = histograms + (first_histogram + item) * layers * total_bins + bin_offsets[column];
  for (int member = tree.members * item; member < tree.members * (item + 1); member++) {
    const Node& node = nodes[tree.batch_first + member];
    Sums* sums = histograms + node.histogram * layers * total_bins + bin_offsets[column];
    for (int layer = 0; layer < layers && node.histogram != first_histogram + item; layer++) {
      Sums siblings[NARROW_BINS / 2];
      for (int first = 0; first < bins; first += NARROW_BINS / 2) {
        i64 at = layer * total_bins + first;
#pragma unroll
        for (int each = 0; each < NARROW_BINS / 2; each++)
          if (first + each < bins) siblings[each] = sums[at + each] - built[at + each];
#pragma unroll
        for (int each = 0; each < NARROW_BINS / 2; each++)
          if (first + each < bins) sums[at + each] = siblings[each];
      }
    }
    Candidate& out = candidates[member * column_count + index];
    out.score = 0;
    if (is_sampled(tree, node, positions[index]) && shares_group(constraints, tree, nodes, &node - nodes, column))
      search_alone(sums, layers > 1 ? sums + total_bins : nullptr, bins, {node.sum_gradients, node.sum_hessians}, tree,
                   direction_of(constraints, tree, column), out);
  }
}

// Sets a node's `leader`, its nearest ancestor with less gain, and counts the node as a follower along the chain of
// leaders. Ties go to the earlier node, so an ancestor with equal gain counts as the better one.
__device__ inline void find_leader(Node* nodes, int index) {
  int leader = index ? nodes[index].parent : -1;
  while (leader >= 0 && nodes[leader].gain >= nodes[index].gain) leader = nodes[leader].leader;
  nodes[index].leader = leader;
  for (; leader >= 0; leader = nodes[leader].leader) atomicAdd(&nodes[leader].followers, 1);
}

// Gives each node its best candidate, if that gains enough, with one block for each node. Ties go to the lowest column.
extern "C" __global__ void choose_splits(const Tree* tree, Node* nodes, const Candidate* candidates,
                                         const int* columns, i64 count) {
  if (blockIdx.x >= tree->batch_size) return;
  const Candidate* by_column = candidates + blockIdx.x * count;
  Best found = {0.0, 0};
  double cost = tree->statistic_cost > 0 ? tree->statistic_cost / fmax((double)nodes[0].sum_hessians, 1.0) : 0.0;
  for (int index = threadIdx.x; index < count; index += blockDim.x)
    found.take({by_column[index].score - (cost > 0 && columns[index] >= tree->first_statistic ? cost : 0.0), index});
  found = block_best(found);
  if (threadIdx.x) return;
  int index = found.key;

  const Candidate best = by_column[index];
  Node& node = nodes[tree->batch_first + blockIdx.x];
  double gradient = shrink(node.sum_gradients, tree->l1), curvature = (double)node.sum_hessians + tree->l2;
  double unsplit = node_score(gradient, curvature, tree->max_step), gain = best.score - unsplit;
  if (!(found.score - unsplit > tree->min_gain && gain > best.score * MIN_RELATIVE_GAIN)) return;
  node.gain = gain * tree->hessian_scale / tree->gradient_scale / tree->gradient_scale;
  node.column = columns[index], node.last_left_bin = best.last_left_bin;
  node.left_gradients = best.left_gradients, node.left_hessians = best.left_hessians;
#pragma unroll
  for (int word = 0; word < BINS / 32; word++) {
    u32 numeric_bits = (1ull << min(max(best.last_left_bin + 1 - 32 * word, 0), 32)) - 1;
    u32 bits = best.last_left_bin < 0 ? best.left_bins[word] : numeric_bits;
    node.left_bins[word] = word ? bits : (bits & ~1u) | best.missing_goes_left;
  }
  if (tree->max_splits && node.gain > 0) find_leader(nodes, tree->batch_first + blockIdx.x);
}
