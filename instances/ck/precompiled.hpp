// The headers that every kernel of classic CK starts with, which are parsed once and precompiled.
//
// Keep ck/tensor_operation/gpu out of this list. Clang 22 merges the explicit specialisations inside
// a precompiled class template, so `MfmaSelector` would silently pick the f64 instruction for fp8.
#include <hip/hip_runtime.h>

#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <regex>
#include <sstream>
#include <vector>

#include "ck/utility/common_header.hpp"
#include "ck/tensor_description/tensor_descriptor_helper.hpp"
#include "ck/tensor_description/cluster_descriptor.hpp"
#include "ck/tensor_description/tensor_space_filling_curve.hpp"
#include "ck/host_utility/kernel_launch.hpp"
