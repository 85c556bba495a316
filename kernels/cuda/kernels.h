#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

// The host's view of the .cu files. Backend describes what each operator computes.
namespace gorgon::cuda {

// Whether the device runs this build's Hopper code: wgmma, bulk copies and dependent launch.
bool runs_hopper_code();

void run_shared(const Queue& queue, const SharedOp& op);

void embed(const Queue& queue, const Matrix& table, TokenId first_token, const RowInfo* rows,
           const Matrix& out);
void add_norm(const Queue& queue, NormArgs args);
void convert(const Queue& queue, const Matrix& in, const Matrix& out, const int32_t* source_rows);
// As convert(), from 16 bits to FP8. Afterwards `in` is undefined.
void quantize_scratch(const Queue& queue, const Matrix& in, const Matrix& out);
// The second half of gated_linear, after a plain product.
void silu_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out);
void gelu_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out);
void rotate_and_store(const Queue& queue, RotateArgs args);

// `deterministic` fixes the order of arithmetic by the number of heads alone. `next_weight` is a hint:
// worth bringing into L2 while attention leaves the memory idle.
void attend(const Queue& queue, const AttentionArgs& args, bool deterministic, const Matrix& next_weight);
void rotate_and_attend(const Queue& queue, const RotateArgs& rotation, AttentionArgs args, bool deterministic,
                       const Matrix& next_weight);

}  // namespace gorgon::cuda
