// The node table: a tree's scales, its root, and the children of its splits.

__device__ inline double scale_of(i64 exponent_total, i64 count, i64 largest_exponent, i64 magnitude_bits) {
  i64 typical_exponent = count ? exponent_total / count : 127;
  int shift = min(TYPICAL_BITS + 127 - typical_exponent, magnitude_bits + 126 - largest_exponent);
  return __int_as_float((min(max(shift, -126), 127) + 127) << 23);
}

__device__ inline void make_leaf(Node* nodes, int index, int parent, int slot) {
  Node& node = nodes[index];
  node.gain = 0, node.column = 0, node.last_left_bin = 0;
  node.left = index, node.parent = parent, node.slot = slot;
  for (int word = 0; word < BINS / 32; word++) node.left_bins[word] = 0xffffffffu;
}

__device__ inline void set_sums(Node& node, Sums sums, const Tree& tree) {
  node.sum_gradients = sums.gradients, node.sum_hessians = sums.hessians;
  node.cover = (double)sums.hessians / tree.hessian_scale;
  double step = sums.hessians ? shrunk(sums.gradients, tree.l1) / ((double)sums.hessians + tree.l2) : 0.0;
  if (tree.max_step > 0) step = fmin(step, tree.max_step);
  step = step * tree.hessian_scale / tree.gradient_scale * tree.step_size;
  node.value = exact_narrow(sums.gradients > 0 ? -step : step);
}

// One thread.
extern "C" __global__ void start_tree(const Rules* shared_rules, const i64* totals, const i64* largest, Tree* tree,
                                      Node* nodes) {
  const Rules rules = *shared_rules;
  double gradient_scale = scale_of(totals[0], totals[1], largest[0], rules.magnitude_bits);
  double hessian_scale = scale_of(totals[2], totals[3], largest[1], rules.magnitude_bits);
  tree->gradient_scale = gradient_scale, tree->hessian_scale = hessian_scale;
  tree->step_size = rules.step_size, tree->min_rows = rules.min_rows;
  tree->l2 = rules.l2 * hessian_scale, tree->l1 = rules.l1 * gradient_scale;
  tree->min_gain = rules.min_gain * gradient_scale * gradient_scale / hessian_scale;
  tree->min_hessian = fmax(rules.min_hessian * hessian_scale, 1.0);
  tree->max_step = rules.max_step * gradient_scale / hessian_scale;
  tree->batch_first = 0, tree->batch_size = 1;
  make_leaf(nodes, 0, 0, 0);
}

// One block of BINS threads.
extern "C" __global__ void sum_root(const Tree* tree, Node* nodes, const Sums* first_column, const int* dense_offsets) {
  Sums all = block_total(first_column, dense_offsets[1]);
  if (!threadIdx.x) set_sums(nodes[0], all, *tree);
}

// One block. The lighter child gets a new slot, the left one in a tie. The heavier takes over its parent's.
extern "C" __global__ void split_nodes(Tree* shared_tree, Node* nodes, i64 first_slot) {
  const Tree tree = *shared_tree;
  int first_child = tree.batch_first + tree.batch_size;
  i64 pairs = 0;
  for (int first = tree.batch_first; first < first_child; first += blockDim.x) {
    int parent = first + threadIdx.x;
    bool splits = parent < first_child && nodes[parent].gain > 0;
    int pair = block_exclusive_sum(splits, pairs), left = first_child + 2 * pair;
    if (!splits) continue;
    const Node node = nodes[parent];
    Sums left_sums = {node.left_gradients, node.left_hessians};
    Sums right_sums = Sums{node.sum_gradients, node.sum_hessians} - left_sums;
    bool builds_left = left_sums.hessians <= right_sums.hessians;
    make_leaf(nodes, left, parent, builds_left ? first_slot + pair : node.slot);
    make_leaf(nodes, left + 1, parent, builds_left ? node.slot : first_slot + pair);
    set_sums(nodes[left], left_sums, tree);
    set_sums(nodes[left + 1], right_sums, tree);
    nodes[parent].left = left;
  }
  __syncthreads();
  if (!threadIdx.x) shared_tree->batch_first = first_child, shared_tree->batch_size = 2 * pairs;
}
