// What the HIP entry points and the scheduler share: a translated kernel, and one launch of it.
#pragma once
#include <stdint.h>

constexpr int kWaveSize = 64;
constexpr int kMaxBlockSize = 1024;

// LDS pointers have 32 bits on the GPU, so LDS lies below the lowest address of any executable.
constexpr uintptr_t kLdsAddress = 0x200000;
constexpr uint32_t kLdsWindowBytes = 0x40000;

struct Dim3 {
  uint32_t x, y, z;
  uint64_t volume() const { return uint64_t{x} * y * z; }
};

// Written by translate.py.
struct Kernel {
  struct Place {
    uint32_t offset, bytes;
  };
  void (*entry)(const void* argument_block);
  const Place* arguments;
  uint32_t argument_count;
  uint32_t static_lds_bytes;
  uint32_t max_block_size;
};

struct Launch {
  const Kernel* kernel;
  const void* argument_block;
  Dim3 grid, block;
  uint32_t dynamic_lds_bytes;
};

struct Device {
  char gfx[32] = "gfx942";
  int cu_num = 304;
  bool is_gfx950 = false;
  bool reverse_order = false;
  uint32_t lds_bytes() const { return (is_gfx950 ? 160 : 64) * 1024; }
};
inline Device device;

void run_grid(const Launch& launch);
