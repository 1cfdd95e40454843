// Fails to compile where a user's CK lacks what the rowwise template needs.
#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"

namespace ck {
using tensor_operation::device::DeviceGemmMultiD_Xdl_CShuffle_V3;
}
using ck::kernel_gemm_xdl_cshuffle_v3_multi_d;
using ck::kernel_gemm_xdl_cshuffle_v3_multi_d_2lds;
