/* A libcuda.so.1 with no GPU behind it, which tells of the card that the environment describes. */
#include <stdlib.h>
#include <string.h>

static long long setting(const char* name) { return atoll(getenv(name)); }

int cuDriverGetVersion(int* version) { return *version = setting("MOCK_VERSION"), 0; }
int cuInit(void) { return setting("MOCK_CAPABILITY") ? 0 : 100; }
int cuDeviceGetName(char* name) { return strcpy(name, "Mock"), 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = setting("MOCK_MEMORY"), 0; }
int cuGetErrorString(int status, const char** text) { return *text = "the mock runs nothing", 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  *value = attribute == 75 ? setting("MOCK_CAPABILITY") / 10 : setting("MOCK_CAPABILITY") % 10;
  return 0;
}

#define RETURNS(status, name) \
  int name(void) { return status; }

RETURNS(0, cuDeviceGet)
RETURNS(0, cuDevicePrimaryCtxRetain)
RETURNS(0, cuCtxSetCurrent)
RETURNS(0, cuStreamCreate)
RETURNS(999, cuMemAlloc_v2)
RETURNS(999, cuMemFree_v2)
RETURNS(999, cuMemcpyAsync)
RETURNS(999, cuModuleLoadData)
RETURNS(999, cuModuleGetFunction)
RETURNS(999, cuLaunchKernel)
RETURNS(999, cuStreamSynchronize)
RETURNS(999, cuStreamBeginCapture_v2)
RETURNS(999, cuStreamEndCapture)
RETURNS(999, cuGraphInstantiateWithFlags)
RETURNS(999, cuGraphDestroy)
RETURNS(999, cuGraphLaunch)
RETURNS(999, cuGraphExecDestroy)
