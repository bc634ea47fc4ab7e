// A CUDA runtime with one H100 whose memory is the host's. Work is done when it is asked for, so streams need no
// queue and an event is a time. No kernel can be launched: kernels.py computes in their place.

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <driver_types.h>

namespace {

constexpr size_t MEMORY_BYTES = size_t{81079} << 20;
constexpr size_t ALIGNMENT = 512;
constexpr int GARBAGE = 255;  // NaN as a float, -1 as an integer
constexpr size_t GARBAGE_BYTES = size_t{2} << 20;

thread_local cudaError_t last_error = cudaSuccess;

template <typename T>
cudaError_t answer(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t allocate(void** place, size_t bytes) {
  if (posix_memalign(place, ALIGNMENT, bytes) != 0) return fail(cudaErrorMemoryAllocation);
  memset(*place, GARBAGE, bytes < GARBAGE_BYTES ? bytes : GARBAGE_BYTES);
  return cudaSuccess;
}

double milliseconds() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

extern "C" {

// The device

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* index) { return answer(index, 0); }
cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice); }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "Fake H100");
  properties->major = 9;
  properties->minor = 0;
  properties->totalGlobalMem = MEMORY_BYTES;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->l2CacheSize = 50 << 20;
  properties->memoryBusWidth = 5120;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int index) {  // its name in CUDA 12
  return cudaGetDeviceProperties(properties, index);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrClockRate: return answer(value, 1980000);
    case cudaDevAttrMemoryClockRate: return answer(value, 2619000);
    default: return fail(cudaErrorNotSupported);
  }
}

// The one call that PyTorch makes to the driver, whose name this library also takes.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaLaunchKernel() { return fail(cudaErrorNoKernelImageForDevice); }
cudaError_t cudaLaunchKernelExC() { return fail(cudaErrorNoKernelImageForDevice); }
cudaError_t __cudaGetKernel() { return fail(cudaErrorNoKernelImageForDevice); }
cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNoKernelImageForDevice); }
unsigned __cudaPushCallConfiguration() { return fail(cudaErrorNoKernelImageForDevice); }

// Memory

cudaError_t cudaMalloc(void** place, size_t bytes) { return allocate(place, bytes); }
cudaError_t cudaHostAlloc(void** place, size_t bytes, unsigned) { return allocate(place, bytes); }

cudaError_t cudaFree(void* memory) {
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) { return answer(attributes, {}); }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = MEMORY_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(target, source, bytes, kind);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  memset(target, value, bytes);
  return cudaSuccess;
}

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, reinterpret_cast<cudaStream_t>(new long));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

// Events

cudaError_t cudaEventCreateWithFlags(double** event, unsigned) { return answer(event, new double); }
cudaError_t cudaEventRecord(double* event, cudaStream_t) { return answer(event, milliseconds()); }
cudaError_t cudaEventRecordWithFlags(double* event, cudaStream_t, unsigned) { return answer(event, milliseconds()); }
cudaError_t cudaEventQuery(double*) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(double*) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* time, double* start, double* end) { return answer(time, float(*end - *start)); }

cudaError_t cudaEventDestroy(double* event) {
  delete event;
  return cudaSuccess;
}
}
