// Buffer instructions. Plain loads, stores and atomics need nothing: the host runs them as they
// are.
#include "lanes.h"

namespace {

struct Resource {
  uint64_t base : 48, stride : 16;
  uint32_t bytes, flags;
};

struct Access {
  Resource resource;
  uint32_t vector_offset, scalar_offset;

  // Null when out of range. As on the hardware, the scalar offset takes no part in the check.
  uint8_t* at(uint32_t offset, uint32_t bytes) const {
    if (resource.stride) fail("buffers with a stride are not supported");
    uint64_t start = uint64_t{vector_offset} + offset;
    if (start + bytes > resource.bytes) return nullptr;
    return reinterpret_cast<uint8_t*>(resource.base + start + scalar_offset);
  }

  // Each dword of a wide access is checked by itself. Visits the part in range, if any.
  template <class Visit>
  void clip(uint32_t bytes, Visit visit) const {
    for (int kept = bytes; kept > 0; kept -= 4)
      if (uint8_t* memory = at(0, kept)) return visit(memory, kept);
  }

  void read(void* to, uint32_t bytes) const {
    memset(to, 0, bytes);
    clip(bytes, [&](uint8_t* memory, int kept) { memcpy(to, memory, kept); });
  }
};

Access access(const Call& call, int first) {
  return {call.arg<Resource>(first), call.arg(first + 1), call.arg(first + 2)};
}

template <class T, int kCount = 1, class Combine>
void atomic(Call& call, Combine combine) {
  call.result = {};
  uint8_t* memory = access(call, 1).at(0, kCount * sizeof(T));
  if (!memory) return;
  memcpy(&call.result, memory, kCount * sizeof(T));
  for (size_t at = 0; at < kCount * sizeof(T); at += sizeof(T)) {
    T value = combine(load<T>(memory + at), load<T>(call.operands[0].bytes + at));
    memcpy(memory + at, &value, sizeof value);
  }
}

// The lanes' data lands side by side from one base, in cells of one dword or four.
void load_to_lds(const Access& source, uint32_t lds_base, int lane, uint32_t bytes) {
  uint32_t offset = (lds_base + lane * (bytes > 4 ? 16 : 4)) % kLdsWindowBytes;
  auto cell = reinterpret_cast<uint8_t*>(kLdsAddress + offset);
  memset(cell, 0, 4);
  source.read(cell, bytes);
}

// Every lane of a wave runs the same scalar instructions, so each can keep its own copy of m0.
uint32_t& m0() {
  static uint32_t of_thread[1024];
  return of_thread[thread_index().x];
}

// (vector offset, resource, offset into both memories)
void load_to_m0(const Call& call, uint32_t bytes) {
  Access source{call.arg<Resource>(1), call.arg(0) + call.arg(2), 0};
  load_to_lds(source, m0() + call.arg(2), lane_index(), bytes);
}

}  // namespace

INTRINSIC(make_buffer_rsrc) {
  call.give(Resource{call.arg<uint64_t>(0), call.arg<uint16_t>(1), call.arg(2), call.arg(3)});
}

INTRINSIC(raw_buffer_load) { access(call, 0).read(&call.result, call.data_bytes); }

INTRINSIC(raw_buffer_store) {
  access(call, 1).clip(call.data_bytes,
                       [&](uint8_t* memory, int kept) { memcpy(memory, call.operands, kept); });
}

// (resource, LDS base, bytes, vector offset, scalar offset, offset into both memories)
WAVE_INTRINSIC(raw_buffer_load_lds) {
  wave.each([&](int lane, Call& call) {
    Access source{call.arg<Resource>(0), call.arg(3) + call.arg(5), call.arg(4)};
    load_to_lds(source, wave.first().arg(1) + call.arg(5), lane, call.arg(2));
  });
}

INTRINSIC(asm_load_dword_to_lds) {
  load_to_lds({call.arg<Resource>(2), call.arg(1), 0}, call.arg(0), lane_index(), 4);
}

INTRINSIC(asm_set_m0) { m0() = call.arg(0); }
INTRINSIC(asm_add_to_m0) { m0() += call.arg(0); }
INTRINSIC(asm_load_dword_to_m0) { load_to_m0(call, 4); }
INTRINSIC(asm_load_dwordx4_to_m0) { load_to_m0(call, 16); }

// (vector offset, resource, offset, whether this lane loads, exec, the value if it does not)
INTRINSIC(asm_load_if) {
  call.result = call.operands[5];
  Access source{call.arg<Resource>(1), call.arg(0) + call.arg(2), 0};
  if (call.arg(3)) source.read(&call.result, call.data_bytes);
}

#define ATOMIC(name, expression, ...)                                           \
  INTRINSIC(raw_buffer_atomic_##name) {                                         \
    atomic<__VA_ARGS__>(call, [](auto old, auto value) { return expression; }); \
  }

ATOMIC(add_i32, old + value, uint32_t)
ATOMIC(add_i64, old + value, uint64_t)
ATOMIC(sub_i32, old - value, uint32_t)
ATOMIC(and_i32, old& value, uint32_t)
ATOMIC(or_i32, old | value, uint32_t)
ATOMIC(xor_i32, old ^ value, uint32_t)
ATOMIC(swap_i32, value, uint32_t)
ATOMIC(smax_i32, old > value ? old : value, int32_t)
ATOMIC(smin_i32, old < value ? old : value, int32_t)
ATOMIC(umax_i32, old > value ? old : value, uint32_t)
ATOMIC(umin_i32, old < value ? old : value, uint32_t)
ATOMIC(fadd_f32, old + value, float)
ATOMIC(fadd_f64, old + value, double)
ATOMIC(fmax_f64, __builtin_fmax(old, value), double)
ATOMIC(fadd_v2f16, old + value, _Float16, 2)
ATOMIC(fadd_v2bf16, old + value, __bf16, 2)
