// Runs a grid on one host thread: a block at a time, a wave at a time, and a coroutine a lane.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lanes.h"

// Saves the System V callee-saved registers and the stack pointer, and resumes another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);
asm(R"(
  .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

constexpr int kSavedRegisters = 6;
constexpr size_t kStackBytes = 4 << 20;
constexpr size_t kPageBytes = 4096;
constexpr int kPoisonByte = 0xff;  // NaN in every float type but fnuz fp8, where it is -240

enum class State { kReady, kAtWaveOperation, kAtBarrier, kExited };

struct Lane {
  void* stack_pointer;
  Lane* next;  // among the lanes being run
  State state;
  Call* call;
  WaveOperation operation;
  Dim3 thread;
  char* stack;
};

Lane lanes[kMaxBlockSize];
Lane* running;
void* scheduler_stack_pointer;
Launch launch;
Dim3 block;

uint64_t in_order(uint64_t step, uint64_t count) {
  return device.reverse_order ? count - 1 - step : step;
}

Dim3 unflatten(uint64_t index, Dim3 size) {
  return {uint32_t(index % size.x), uint32_t(index / size.x % size.y),
          uint32_t(index / size.x / size.y)};
}

char* map(uintptr_t address, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory =
      mmap(reinterpret_cast<void*>(address), bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED || (address && reinterpret_cast<uintptr_t>(memory) != address))
    fail("cannot map %zu bytes at %#zx", bytes, address);
  return static_cast<char*>(memory);
}

// Goes straight to the next lane, whose call stack is alike, so that returns stay predictable.
void suspend(State state) {
  Lane* self = running;
  self->state = state;
  running = self->next;
  switch_stack(&self->stack_pointer, running ? running->stack_pointer : scheduler_stack_pointer);
}

void lane_main() {
  launch.kernel->entry(launch.argument_block);
  suspend(State::kExited);
}

void start_lane(int index) {
  Lane& lane = lanes[index];
  if (!lane.stack) {
    lane.stack = map(0, kStackBytes);
    madvise(lane.stack, kStackBytes, MADV_NOHUGEPAGE);
    mprotect(lane.stack, kPageBytes, PROT_NONE);
  }
  // Staggered, or the same frame of every lane would fall into the same cache sets.
  auto top = reinterpret_cast<void**>(lane.stack + kStackBytes - index % kWaveSize * 9 * 64);
  top[-2] = reinterpret_cast<void*>(lane_main);
  lane.stack_pointer = top - 2 - kSavedRegisters;
  lane.state = State::kReady;
  lane.thread = unflatten(index, launch.block);
}

void run_ready_lanes(Lane* wave, int size) {
  running = nullptr;
  for (int step = size - 1; step >= 0; --step) {
    Lane& lane = wave[in_order(step, size)];
    if (lane.state != State::kReady) continue;
    lane.next = running;
    running = &lane;
  }
  if (running) switch_stack(&scheduler_stack_pointer, running->stack_pointer);
}

// Where lanes have diverged, those earliest in the program go first, and so rejoin the others.
bool run_wave_operation(Lane* wave, int size) {
  Lane* earliest = nullptr;
  for (Lane* lane = wave; lane < wave + size; ++lane)
    if (lane->state == State::kAtWaveOperation &&
        (!earliest || lane->call->site < earliest->call->site))
      earliest = lane;
  if (!earliest) return false;
  Wave group{};
  for (int index = 0; index < size; ++index) {
    Lane& lane = wave[index];
    if (lane.state != State::kAtWaveOperation || lane.call->site != earliest->call->site) continue;
    group.lanes[index] = lane.call;
    group.active |= uint64_t{1} << index;
    lane.state = State::kReady;
  }
  earliest->operation(group);
  return true;
}

void run_wave_to_barrier(Lane* wave, int size) {
  do run_ready_lanes(wave, size);
  while (run_wave_operation(wave, size));
}

bool release_barrier(int threads) {
  bool released = false;
  for (Lane* lane = lanes; lane < lanes + threads; ++lane) {
    if (lane->state != State::kAtBarrier) continue;
    lane->state = State::kReady;
    released = true;
  }
  return released;
}

void run_block() {
  static char* lds = map(kLdsAddress, kLdsWindowBytes);
  memset(lds, kPoisonByte, device.lds_bytes());
  int threads = launch.block.volume(), waves = (threads + kWaveSize - 1) / kWaveSize;
  for (int index = 0; index < threads; ++index) start_lane(index);
  do {
    for (int step = 0; step < waves; ++step) {
      int first = in_order(step, waves) * kWaveSize;
      run_wave_to_barrier(lanes + first, threads - first < kWaveSize ? threads - first : kWaveSize);
    }
  } while (release_barrier(threads));
}

}  // namespace

void run_grid(const Launch& requested) {
  launch = requested;
  for (uint64_t step = 0; step < launch.grid.volume(); ++step) {
    block = unflatten(in_order(step, launch.grid.volume()), launch.grid);
    run_block();
  }
}

const Launch& current_launch() { return launch; }
Dim3 block_index() { return block; }
Dim3 thread_index() { return running->thread; }
int lane_index() { return (running - lanes) % kWaveSize; }

void wait_for_block() { suspend(State::kAtBarrier); }

void wait_for_wave(Call& call, WaveOperation operation) {
  running->call = &call;
  running->operation = operation;
  suspend(State::kAtWaveOperation);
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("cpu_hip: ", stderr);
  vfprintf(stderr, format, values);
  fputs("\n", stderr);
  abort();
}
