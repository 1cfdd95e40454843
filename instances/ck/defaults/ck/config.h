// CMake writes this file, so a checkout of CK that was never built has none.
#pragma once
#define CK_ENABLE_INT8 1
#define CK_ENABLE_FP8 1
#define CK_ENABLE_BF8 1
#define CK_ENABLE_FP16 1
#define CK_ENABLE_BF16 1
#define CK_ENABLE_FP32 1
#define CK_ENABLE_FP64 1
