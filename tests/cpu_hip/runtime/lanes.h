// What an intrinsic sees: its operands, its lane, and the other lanes of its wave.
#pragma once
#include <string.h>

#include "kernel.h"

template <class T>
T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

struct alignas(64) Slot {
  uint8_t bytes[64];
};

// One lane's call of an intrinsic. Written by the shims of calls.py.
struct Call {
  uint32_t site;           // numbers the calls in program order
  uint32_t literal_zeros;  // bit i: operand i is the constant 0
  uint32_t data_bytes;     // of the result or, without one, of the first operand
  Slot result;
  Slot operands[];

  template <class T = uint32_t>
  T arg(int index) const {
    return load<T>(&operands[index]);
  }
  template <class T>
  void give(T value) {
    memcpy(&result, &value, sizeof value);
  }
};

// The lanes that execute one instruction together. Exited and diverged lanes are null.
struct Wave {
  Call* lanes[kWaveSize];
  uint64_t active;

  Call& first() const { return *lanes[__builtin_ctzll(active)]; }
  template <class Visit>
  void each(Visit visit) const {
    for (int lane = 0; lane < kWaveSize; ++lane)
      if (lanes[lane]) visit(lane, *lanes[lane]);
  }
};
using WaveOperation = void (*)(const Wave&);

const Launch& current_launch();
Dim3 block_index();
Dim3 thread_index();
int lane_index();

void wait_for_block();
void wait_for_wave(Call& call, WaveOperation operation);
[[noreturn]] void fail(const char* format, ...);

// The body runs for each lane by itself, and sees `call`.
#define INTRINSIC(name) extern "C" void amdgcn_##name([[maybe_unused]] Call& call)

// The body runs once, when the wave's lanes have arrived, and sees `wave`.
#define WAVE_INTRINSIC(name)                            \
  static void wave_##name(const Wave&);                 \
  INTRINSIC(name) { wait_for_wave(call, wave_##name); } \
  static void wave_##name([[maybe_unused]] const Wave& wave)
