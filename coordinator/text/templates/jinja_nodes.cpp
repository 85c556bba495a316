#include "coordinator/text/templates/jinja_nodes.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "coordinator/text/templates/jinja_values.h"

namespace gorgon {
namespace {

using jinja::cast_stmt;
using jinja::context;
using jinja::func_args;
using jinja::is_val;
using jinja::mk_val;
using jinja::statement_ptr;
using jinja::statements;
using jinja::value;

constexpr int kMaxDepth = 500;  // Of nodes that are running.
constexpr int kMaxValueDepth = 100;
// What counts as a step, besides a node.
constexpr size_t kBytesPerStep = 256;
constexpr size_t kItemsPerStep = 16;
constexpr int kStepsPerScope = 20;

// The state of this thread's render.
struct Render {
  context* globals = nullptr;
  RenderLimits limits = {};
  std::string* output = nullptr;
  int64_t steps = 0;
  int depth = 0;

  void spend(size_t count) {
    steps += static_cast<int64_t>(count);
    if (limits.abandoned.stop_requested()) throw std::runtime_error("the client has gone");
    if (steps > limits.max_steps)
      throw std::runtime_error(fmt::format("it takes more than {} steps", limits.max_steps));
  }
};

thread_local Render render;

using Action = std::function<value(context&)>;

// Runs an action in place of the node that it keeps, within the limits.
struct Mended : jinja::expression {
  statement_ptr original;
  Action action;

  value execute_impl(context& scope) const override {
    struct Level {
      Level() { ++render.depth; }
      ~Level() { --render.depth; }
    } const level;
    if (render.depth > kMaxDepth)
      throw std::runtime_error(fmt::format("it recurses more than {} levels deep", kMaxDepth));
    value result = action(scope);
    render.spend(1 + result->val_str.length() / kBytesPerStep + result->val_arr.size() / kItemsPerStep);
    return result;
  }
};

void replace(statement_ptr& node, Action action) {
  auto mended = std::make_unique<Mended>();
  mended->pos = node->pos;
  mended->original = std::move(node);
  mended->action = std::move(action);
  node = std::move(mended);
}

value nothing() { return mk_val<jinja::value_undefined>(); }

// Not through execute(), which would catch and throw again at every level.
value evaluate(const statement_ptr& node, context& scope) {
  return node ? node->execute_impl(scope) : nullptr;
}

void run_all(const statements& body, context& scope) {
  for (const statement_ptr& node : body) evaluate(node, scope);
}

std::string captured(const statements& body, context& scope) {
  struct Capture {
    std::string text;
    std::string* outer = std::exchange(render.output, &text);
    ~Capture() { render.output = outer; }
  } capture;
  run_all(body, scope);
  return std::move(capture.text);
}

func_args arguments(const statements& nodes, context& scope) {
  func_args args(scope);
  for (const statement_ptr& node : nodes) args.push_back(evaluate(node, scope));
  return args;
}

// Only an assignment can make a value contain itself, or grow deeper without end.
void check_depth(const value& item, const value& holder, int depth, size_t& visited) {
  if (item == holder || depth > kMaxValueDepth)
    throw std::runtime_error("it makes a value that nests too deeply");
  if (++visited % kItemsPerStep == 0) render.spend(1);
  for (const value& part : item->val_arr) check_depth(part, holder, depth + 1, visited);
  for (const auto& [key, part] : item->val_obj) check_depth(part, holder, depth + 1, visited);
}

void mend(statement_ptr& node);

void mend_all(statements& nodes) { std::ranges::for_each(nodes, mend); }

// Leaves one node, whose value is the text of the body. It has a scope of its own.
void mend_captured(statements& body) {
  mend_body(body);
  auto block = std::make_unique<jinja::program>(std::move(body));
  const statements* inner = &block->body;
  body.clear();
  replace(body.emplace_back(std::move(block)), [inner](context& scope) {
    render.spend(kStepsPerScope);
    context own(scope);
    return text_value(captured(*inner, own));
  });
}

Action lookup(const jinja::identifier& node) {
  return [&name = node.val](context& scope) -> value {
    value found = scope.get_val(name);
    const auto builtin = jinja::global_builtins().find(name);
    if (!found->is_undefined() || builtin == jinja::global_builtins().end()) return found;
    return mk_val<jinja::value_func>(name, [builtin](const func_args& args) {
      if (builtin->first == "range") {
        const double first = args.count() > 1 ? args.get_pos(0)->as_float() : 0;
        const double stride = args.count() > 2 ? args.get_pos(2)->as_float() : 1;
        if (!((args.get_pos(args.count() > 1 ? 1 : 0)->as_float() - first) / stride <= kMaxTemplateItems))
          throw std::runtime_error(fmt::format("range() is limited to {} items", kMaxTemplateItems));
      }
      return builtin->second(args);
    });
  };
}

// The engine's filters double as methods and attributes, which would hide keys such as "default" or "length".
value member_of(const value& object, const value& key, bool dotted) {
  const bool is_object = is_val<jinja::value_object>(object);
  if (is_val<jinja::value_string>(key)) {
    const std::string name = text_of(key);
    const bool is_method =
        is_object && (name == "get" || name == "items" || name == "keys" || name == "values");
    if (is_method && (dotted || !object->has_key(key)) && object->get_builtins().contains(name))
      return mk_val<jinja::value_func>(name, object->get_builtins().at(name), object);
  }
  value missing = nothing();
  if (is_object) return key->is_undefined() ? missing : object->at(key, missing);
  if (!key->is_numeric()) return missing;
  if (is_val<jinja::value_array>(object)) return object->at(key->as_int(), missing);
  if (!is_val<jinja::value_string>(object)) return missing;
  const value cut = slice_of(
      object, key, key->as_int() == -1 ? nullptr : mk_val<jinja::value_int>(key->as_int() + 1), nullptr);
  return cut->as_bool() ? cut : missing;
}

Action member(jinja::member_expression& node) {
  mend(node.object);
  if (auto* slice = cast_stmt<jinja::slice_expression>(node.property)) {
    for (statement_ptr* part : {&slice->start_expr, &slice->stop_expr, &slice->step_expr}) mend(*part);
    return [&node, slice](context& scope) {
      return slice_of(evaluate(node.object, scope), evaluate(slice->start_expr, scope),
                      evaluate(slice->stop_expr, scope), evaluate(slice->step_expr, scope));
    };
  }
  if (const auto* name = cast_stmt<jinja::identifier>(node.property); name != nullptr && !node.computed)
    return [&node, name](context& scope) {
      return member_of(evaluate(node.object, scope), text_value(name->val), true);
    };
  mend(node.property);
  return [&node](context& scope) {
    return member_of(evaluate(node.object, scope), evaluate(node.property, scope), false);
  };
}

value call_builtin(const std::string& name, const value& input, const func_args& args, const char* kind) {
  const auto found = input->get_builtins().find(name);
  if (found == input->get_builtins().end())
    throw std::runtime_error(
        fmt::format("the {} '{}' is not supported for a value of type {}", kind, name, input->type()));
  return jinja::value_func_t(name, found->second, input).invoke(args);
}

Action call(jinja::call_expression& node) {
  mend_all(node.args);
  auto* method = cast_stmt<jinja::member_expression>(node.callee);
  const auto* name =
      method != nullptr && !method->computed ? cast_stmt<jinja::identifier>(method->property) : nullptr;
  if (name == nullptr) {
    const auto* function = cast_stmt<jinja::identifier>(node.callee);
    mend(node.callee);
    return [&node, function](context& scope) {
      const value callee = evaluate(node.callee, scope);
      if (callee->is_undefined() && function != nullptr)
        throw std::runtime_error(function->val + "() is not defined");
      return callee->invoke(arguments(node.args, scope));
    };
  }
  mend(method->object);
  return [&node, method, name](context& scope) {
    const value object = evaluate(method->object, scope);
    const func_args args = arguments(node.args, scope);
    const value result = mended_method(name->val, object, args);
    return result ? result : call_builtin(name->val, object, args, "method");
  };
}

// `applied` is a filter's name, or a call of it.
Action filter(statement_ptr& applied, const statement_ptr& operand) {
  auto* with_args = cast_stmt<jinja::call_expression>(applied);
  const auto* name = cast_stmt<jinja::identifier>(with_args != nullptr ? with_args->callee : applied);
  if (name == nullptr) throw std::runtime_error("a filter must be a name");
  if (with_args != nullptr) mend_all(with_args->args);
  return [&operand, with_args, name](context& scope) {
    const value input = evaluate(operand, scope);
    const func_args args = with_args != nullptr ? arguments(with_args->args, scope) : func_args(scope);
    if (value result = mended_filter(name->val, input, args)) return result;
    const bool loops =
        name->val.starts_with("select") || name->val.starts_with("reject") || name->val == "map";
    const value subject = loops && !input->is_none() ? mk_val<jinja::value_array>(items_of(input)) : input;
    return call_builtin(name->val == "count" ? "length" : name->val, subject, args, "filter");
  };
}

// Lets the engine work on a value that is already known.
struct Known : jinja::expression {
  value known;
  explicit Known(value given) : known(std::move(given)) {}
  value execute_impl(context& /*scope*/) const override { return known; }
};

Action binary(jinja::binary_expression& node) {
  mend(node.left);
  mend(node.right);
  return [&node](context& scope) -> value {
    const std::string& sign = node.op.value;
    value left = evaluate(node.left, scope);
    if (sign == "and" || sign == "or")
      return left->as_bool() == (sign == "or") ? left : evaluate(node.right, scope);
    value right = evaluate(node.right, scope);
    const bool left_is_text = is_val<jinja::value_string>(left);
    const bool right_is_text = is_val<jinja::value_string>(right);
    if (sign == "==" || sign == "!=")
      return mk_val<jinja::value_bool>(are_equal(left, right) == (sign == "=="));
    if (sign == "~" || (sign == "+" && left_is_text && right_is_text))
      return text_value(text_of(left) + text_of(right));
    if (sign == "+" && left_is_text != right_is_text)
      throw std::runtime_error(fmt::format("it adds values of type {} and {}", left->type(), right->type()));
    if (sign == "*" && left_is_text != right_is_text) {
      const double count = std::max((left_is_text ? right : left)->as_float(), 0.0);
      const auto bytes = static_cast<double>((left_is_text ? left : right)->val_str.length());
      render.spend(static_cast<size_t>(std::min<double>(count * (1 + bytes / 16), render.limits.max_steps)));
    }
    if (left->is_undefined() && (sign == "in" || sign == "not in"))
      return mk_val<jinja::value_bool>(sign != "in");
    if (left->val_arr.size() + right->val_arr.size() > kMaxTemplateItems && sign == "+")
      throw std::runtime_error(fmt::format("it makes a list of over {} items", kMaxTemplateItems));
    return jinja::binary_expression(node.op, std::make_unique<Known>(std::move(left)),
                                    std::make_unique<Known>(std::move(right)))
        .execute_impl(scope);
  };
}

Action macro(jinja::macro_statement& node) {
  mend_body(node.body);
  std::vector<std::pair<std::string, const statement_ptr*>> parameters;  // With their defaults.
  for (statement_ptr& parameter : node.args) {
    auto* preset = cast_stmt<jinja::keyword_argument_expression>(parameter);
    const auto* name = cast_stmt<jinja::identifier>(preset != nullptr ? preset->key : parameter);
    if (name == nullptr) throw std::runtime_error("a macro's parameter must be a name");
    if (preset != nullptr) mend(preset->val);
    parameters.emplace_back(name->val, preset != nullptr ? &preset->val : nullptr);
  }
  const auto* name = cast_stmt<jinja::identifier>(node.name);
  if (name == nullptr) throw std::runtime_error("a macro needs a name");
  return [&node, name, parameters](context& outer) {
    const auto run = [&node, &parameters, is_global = &outer == render.globals](const func_args& args) {
      render.spend(kStepsPerScope);
      context scope(is_global ? *render.globals : args.ctx);
      scope.set_val("caller", args.ctx.get_val("caller"));
      for (size_t index = 0; index < parameters.size(); ++index) {
        const auto& [parameter, preset] = parameters[index];
        const value given = args.get_kwarg_or_pos(parameter, index);
        scope.set_val(parameter,
                      given->is_undefined() && preset != nullptr ? evaluate(*preset, scope) : given);
      }
      return text_value(captured(node.body, scope));
    };
    outer.set_val(name->val, mk_val<jinja::value_func>(name->val, run));
    return nothing();
  };
}

// Each round gets a scope of its own, so that what it sets is gone in the next.
void mend_loop(jinja::for_statement& node) {
  auto* filtered = cast_stmt<jinja::select_expression>(node.iterable);
  statement_ptr& source = filtered != nullptr ? filtered->lhs : node.iterable;
  if (filtered != nullptr) mend(filtered->test);
  mend(source);
  replace(source, [list = source.get()](context& scope) {
    const std::vector<value> items = items_of(list->execute_impl(scope));
    render.spend((items.size() + 1) * kStepsPerScope);
    return mk_val<jinja::value_array>(items);
  });
  mend_body(node.default_block);
  mend_body(node.body);
  auto block = std::make_unique<jinja::program>(std::move(node.body));
  const statements* body = &block->body;
  node.body.clear();
  replace(node.body.emplace_back(std::move(block)), [body](context& scope) {
    context own(scope);
    run_all(*body, own);
    return nothing();
  });
}

void mend_assignment(jinja::set_statement& node) {
  mend(node.val);
  if (!node.val) {
    mend_captured(node.body);
    node.val = std::move(node.body.front());
  }
  auto* target = cast_stmt<jinja::member_expression>(node.assignee);
  if (target == nullptr) return;
  mend(target->object);
  replace(node.val, [source = node.val.get(), target](context& scope) {
    value assigned = source->execute_impl(scope);
    size_t visited = 0;
    check_depth(assigned, evaluate(target->object, scope), 0, visited);
    return assigned;
  });
}

// Mends the parts of a node that the engine runs itself.
void mend_parts(statement_ptr& node) {
  if (auto* loop = cast_stmt<jinja::for_statement>(node)) mend_loop(*loop);
  if (auto* assignment = cast_stmt<jinja::set_statement>(node)) mend_assignment(*assignment);
  if (auto* list = cast_stmt<jinja::array_literal>(node)) mend_all(list->val);
  if (auto* tuple = cast_stmt<jinja::tuple_literal>(node)) mend_all(tuple->val);
  if (auto* unary = cast_stmt<jinja::unary_expression>(node)) mend(unary->argument);
  if (auto* keyword = cast_stmt<jinja::keyword_argument_expression>(node)) mend(keyword->val);
  if (auto* select = cast_stmt<jinja::select_expression>(node)) {
    for (statement_ptr* part : {&select->lhs, &select->test}) mend(*part);
  }
  if (auto* ternary = cast_stmt<jinja::ternary_expression>(node)) {
    for (statement_ptr* part : {&ternary->condition, &ternary->true_expr, &ternary->false_expr}) mend(*part);
  }
  if (auto* object = cast_stmt<jinja::object_literal>(node)) {
    for (auto& [key, item] : object->val) {
      mend(key);
      mend(item);
    }
  }
  if (auto* test = cast_stmt<jinja::test_expression>(node)) {
    mend(test->operand);
    if (auto* with_args = cast_stmt<jinja::call_expression>(test->test)) mend_all(with_args->args);
  }
  if (auto* block = cast_stmt<jinja::call_statement>(node)) {
    mend_all(cast_stmt<jinja::call_expression>(block->call)->args);
    mend_captured(block->body);
  }
}

Action action_for(statement_ptr& node) {
  if (const auto* name = cast_stmt<jinja::identifier>(node)) return lookup(*name);
  if (auto* access = cast_stmt<jinja::member_expression>(node)) return member(*access);
  if (auto* called = cast_stmt<jinja::call_expression>(node)) return call(*called);
  if (auto* operation = cast_stmt<jinja::binary_expression>(node)) return binary(*operation);
  if (auto* definition = cast_stmt<jinja::macro_statement>(node)) return macro(*definition);
  if (auto* filtered = cast_stmt<jinja::filter_expression>(node)) {
    mend(filtered->operand);
    return filter(filtered->filter, filtered->operand);
  }
  if (auto* block = cast_stmt<jinja::filter_statement>(node)) {
    mend_captured(block->body);
    return filter(block->filter, block->body.front());
  }
  if (auto* branch = cast_stmt<jinja::if_statement>(node)) {
    mend(branch->test);
    mend_body(branch->body);
    mend_body(branch->alternate);
    return [branch](context& scope) {
      run_all(evaluate(branch->test, scope)->as_bool() ? branch->body : branch->alternate, scope);
      return nothing();
    };
  }
  mend_parts(node);
  return [original = node.get()](context& scope) { return original->execute_impl(scope); };
}

void mend(statement_ptr& node) {
  if (node) replace(node, action_for(node));
}

}  // namespace

// Text goes to the output as it is made, so that `break` and `continue` do not lose what came before them.
void mend_body(statements& body) {
  for (statement_ptr& node : body) {
    mend(node);
    Action& action = cast_stmt<Mended>(node)->action;
    action = [inner = std::move(action)](context& scope) {
      value result = inner(scope);
      *render.output += text_of(result);
      if (render.output->size() > kMaxTemplateBytes)
        throw std::runtime_error("it makes a text of over 64 MiB");
      return result;
    };
  }
}

std::string run_mended(const statements& body, context& globals, const RenderLimits& limits) {
  render = {.globals = &globals, .limits = limits};
  return captured(body, globals);
}

}  // namespace gorgon
