// Where a lane is in its grid, and control over its progress.
#include "lanes.h"

INTRINSIC(workitem_id_x) { call.give(thread_index().x); }
INTRINSIC(workitem_id_y) { call.give(thread_index().y); }
INTRINSIC(workitem_id_z) { call.give(thread_index().z); }
INTRINSIC(workgroup_id_x) { call.give(block_index().x); }
INTRINSIC(workgroup_id_y) { call.give(block_index().y); }
INTRINSIC(workgroup_id_z) { call.give(block_index().z); }
INTRINSIC(wavefrontsize) { call.give(kWaveSize); }
INTRINSIC(groupstaticsize) { call.give(current_launch().kernel->static_lds_bytes); }
INTRINSIC(kernarg_segment_ptr) { call.give(current_launch().argument_block); }

// The hidden arguments of code object version 5.
INTRINSIC(implicitarg_ptr) {
  static struct {
    Dim3 blocks;
    uint16_t threads[3], remainders[3];
    uint64_t reserved[2], global_offsets[3];
    uint16_t dimensions;
    uint8_t unused_services[54];
    uint32_t dynamic_lds_bytes;
    uint8_t unused_tail[132];
  } hidden;
  const Launch& launch = current_launch();
  auto [x, y, z] = launch.block;
  hidden = {.blocks = launch.grid,
            .threads = {uint16_t(x), uint16_t(y), uint16_t(z)},
            .dimensions = 3,
            .dynamic_lds_bytes = launch.dynamic_lds_bytes};
  call.give(&hidden);
}

// HSA's dispatch packet, whose grid counts threads.
INTRINSIC(dispatch_ptr) {
  static struct {
    uint16_t header, dimensions, threads[3], reserved;
    Dim3 grid;
    uint32_t scratch_bytes, lds_bytes;
    uint8_t unused_tail[32];
  } packet;
  const Launch& launch = current_launch();
  auto [x, y, z] = launch.block;
  packet = {.dimensions = 3,
            .threads = {uint16_t(x), uint16_t(y), uint16_t(z)},
            .grid = {launch.grid.x * x, launch.grid.y * y, launch.grid.z * z},
            .lds_bytes = launch.kernel->static_lds_bytes + launch.dynamic_lds_bytes};
  call.give(&packet);
}

INTRINSIC(s_barrier) { wait_for_block(); }
WAVE_INTRINSIC(wave_barrier) {}
INTRINSIC(trap) { fail("the kernel trapped"); }
INTRINSIC(debugtrap) { fail("the kernel trapped"); }
