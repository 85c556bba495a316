#include "tools/train/trees/tree_picture.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace gorgon {
namespace {

constexpr int kMargin = 40;
constexpr int kTop = 76;
constexpr int kColumnWidth = 120;
constexpr int kLineHeight = 24;
constexpr int kLeastWidth = 560;

// A node shares its line with its likeliest child. Returns the next free line.
int assign_lines(const MedusaTree& tree, int node, int line, std::vector<int>& lines) {
  lines[node] = line;
  int next = line;
  for (int child = node + 1; child < std::ssize(tree); ++child) {
    if (tree[child].parent == node) next = assign_lines(tree, child, next, lines);
  }
  return std::max(next, line + 1);
}

}  // namespace

std::string draw_tree(const MedusaTree& tree, const std::string& caption) {
  std::vector<int> lines(tree.size());
  const int line_count = assign_lines(tree, 0, 0, lines);
  const int depth = std::ranges::max(tree, {}, &TreeNode::depth).depth;
  const auto x = [&](int node) { return kMargin + tree[node].depth * kColumnWidth; };
  const auto y = [&](int node) { return kTop + lines[node] * kLineHeight; };

  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="11">)"
      R"(<rect width="100%" height="100%" fill="white"/><text x="16" y="24" font-size="14">{}</text>)",
      std::max(kLeastWidth, 3 * kMargin + depth * kColumnWidth), kTop + line_count * kLineHeight, caption);
  for (int column = 0; column <= depth; ++column) {
    svg += fmt::format(R"(<text x="{}" y="52" text-anchor="middle" fill="#555">{}</text>)",
                       kMargin + column * kColumnWidth,
                       column == 0 ? "root" : fmt::format("head {}", column - 1));
  }
  for (int node = 1; node < std::ssize(tree); ++node) {
    const int parent = tree[node].parent;
    svg += fmt::format(R"(<path d="M{} {}V{}H{}" fill="none" stroke="#bbb"/>)", x(parent), y(parent), y(node),
                       x(node));
  }
  for (int node = 0; node < std::ssize(tree); ++node) {
    const float chance = tree[node].chance;
    svg += fmt::format(
        "\n"
        R"svg(<g transform="translate({} {})"><circle r="9" fill="hsl(160,55%,{:.0f}%)" stroke="#176b50"/>)svg"
        R"(<text y="4" text-anchor="middle">{}</text><text x="13" y="-4" fill="#555">{:.1f}%</text></g>)",
        x(node), y(node), 97 - 52 * std::sqrt(chance), node == 0 ? "" : std::to_string(tree[node].rank),
        100 * chance);
  }
  return svg + "\n</svg>\n";
}

}  // namespace gorgon
