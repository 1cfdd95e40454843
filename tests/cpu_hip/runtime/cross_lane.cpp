// Instructions that move values between the lanes of a wave.
#include "lanes.h"

namespace {

// What lane `source` passed as an operand. An absent lane reads as zero.
uint64_t from_lane(const Wave& wave, uint32_t source, int operand) {
  const Call* call = wave.lanes[source % kWaveSize];
  return call ? call->arg<uint64_t>(operand) : 0;
}

int two_bit_choice(uint32_t choices, int lane) {
  return (lane & ~3) | (choices >> lane % 4 * 2 & 3);
}

// The lane that a DPP control reads, or -1 for none. A row is 16 lanes.
int dpp_source(uint32_t control, int lane) {
  int column = lane % 16, row = lane - column, distance = control % 16;
  if (control < 0x100) return two_bit_choice(control, lane);
  switch (control & ~15) {
    case 0x100: return column + distance < 16 ? lane + distance : -1;  // row_shl
    case 0x110: return column >= distance ? lane - distance : -1;      // row_shr
    case 0x120: return row + ((column - distance) & 15);               // row_ror
    case 0x150: return row + distance;                                 // row_newbcast
  }
  switch (control) {
    case 0x130: return lane < 63 ? lane + 1 : -1;  // wave_shl
    case 0x134: return (lane + 1) & 63;            // wave_rol
    case 0x138: return lane - 1;                   // wave_shr
    case 0x13c: return (lane - 1) & 63;            // wave_ror
    case 0x140: return lane ^ 15;                  // row_mirror
    case 0x141: return lane ^ 7;                   // row_half_mirror
    case 0x142: return row - 1;                    // row_bcast:15
    case 0x143: return lane >= 32 ? 31 : -1;       // row_bcast:31
  }
  fail("unknown DPP control %#x", control);
}

// From `value` on: the value, control, row mask, bank mask, and whether no source gives zero.
void dpp(const Wave& wave, int value) {
  wave.each([&](int lane, Call& call) {
    int source = dpp_source(call.arg(value + 1), lane);
    bool enabled = call.arg(value + 2) >> lane / 16 & call.arg(value + 3) >> lane / 4 % 4 & 1;
    call.result = call.operands[0];
    if (!enabled) return;
    if (source >= 0 && wave.lanes[source])
      call.give(from_lane(wave, source, value));
    else if (call.arg<uint8_t>(value + 4) & 1)
      call.give(uint64_t{0});
  });
}

// Exchanges the odd rows of the first operand with the even rows of the second.
void swap_rows(const Wave& wave, int row_size) {
  wave.each([&](int lane, Call& call) {
    uint64_t other = uint32_t(from_lane(wave, lane ^ row_size, lane & row_size ? 1 : 0));
    call.give(lane & row_size ? other | uint64_t{call.arg(1)} << 32 : call.arg(0) | other << 32);
  });
}

void count_lower_lanes(Call& call, uint64_t mask) {
  call.give(call.arg(1) + __builtin_popcountll(mask & ((uint64_t{1} << lane_index()) - 1)));
}

void vote(const Wave& wave, bool (*agrees)(const Call&)) {
  uint64_t votes = 0;
  wave.each([&](int lane, Call& call) { votes |= uint64_t{agrees(call)} << lane; });
  wave.each([&](int, Call& call) { call.give(votes); });
}

// The third operand is one of LLVM's integer predicates, which start at 32.
bool compare(const Call& call) {
  uint32_t a = call.arg(0), b = call.arg(1);
  int32_t x = a, y = b;
  bool outcomes[] = {a == b, a != b, a > b, a >= b, a<b, a <= b, x> y, x >= y, x < y, x <= y};
  return outcomes[call.arg(2) - 32];
}

}  // namespace

INTRINSIC(mbcnt_lo) { count_lower_lanes(call, call.arg(0)); }
INTRINSIC(mbcnt_hi) { count_lower_lanes(call, uint64_t{call.arg(0)} << 32); }

WAVE_INTRINSIC(readfirstlane) {
  wave.each([&](int, Call& call) { call.result = wave.first().operands[0]; });
}

WAVE_INTRINSIC(readlane) {
  wave.each([&](int, Call& call) { call.give(from_lane(wave, wave.first().arg(1), 0)); });
}

WAVE_INTRINSIC(ballot) {
  vote(wave, [](const Call& call) -> bool { return call.arg<uint8_t>(0) & 1; });
}

WAVE_INTRINSIC(icmp_i64_i32) { vote(wave, compare); }

WAVE_INTRINSIC(ds_bpermute) {
  wave.each([&](int, Call& call) { call.give(from_lane(wave, call.arg(0) / 4, 1)); });
}

WAVE_INTRINSIC(ds_permute) {
  uint32_t received[kWaveSize] = {};
  wave.each([&](int, Call& call) { received[call.arg(0) / 4 % kWaveSize] = call.arg(1); });
  wave.each([&](int lane, Call& call) { call.give(received[lane]); });
}

WAVE_INTRINSIC(ds_swizzle) {
  uint32_t pattern = wave.first().arg(1);
  if (pattern >= 0xc000) fail("ds.swizzle's rotate and FFT modes are not supported");
  wave.each([&](int lane, Call& call) {
    int masked = (lane & 32) | ((((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31);
    call.give(from_lane(wave, pattern & 0x8000 ? two_bit_choice(pattern, lane) : masked, 0));
  });
}

WAVE_INTRINSIC(mov_dpp) { dpp(wave, 0); }
WAVE_INTRINSIC(update_dpp) { dpp(wave, 1); }
WAVE_INTRINSIC(permlane16_swap) { swap_rows(wave, 16); }
WAVE_INTRINSIC(permlane32_swap) { swap_rows(wave, 32); }
