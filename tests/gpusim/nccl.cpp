// Stands in for libnccl.so.2 under CuPy's own binding, and hands every call to `nccl_api.py`.
#include <cstdint>

using Word = std::uint64_t;
struct UniqueId { char bytes[128]; };

extern "C" int (*nccl_handler)(const char* name, const Word* arguments);
int (*nccl_handler)(const char* name, const Word* arguments);

template <class... Arguments>
static int forward(const char* name, Arguments... arguments) {
    const Word words[] = {Word(arguments)..., 0};
    return nccl_handler(name, words);
}

extern "C" {
const char* ncclGetErrorString(int) { return "see the simulator's faults"; }
int ncclGetVersion(int* version) { return *version = 22501, 0; }
int nccl_async_error = 0;
int ncclCommGetAsyncError(void*, int* status) { return *status = nccl_async_error, 0; }

int ncclGetUniqueId(UniqueId* id) { return forward(__func__, id); }
int ncclCommInitRankConfig(void** comm, int ranks, UniqueId id, int rank, void*) {
    return forward(__func__, comm, ranks, &id, rank);
}
int ncclCommDestroy(void* comm) { return forward(__func__, comm); }
int ncclGroupStart() { return forward(__func__); }
int ncclGroupEnd() { return forward(__func__); }
int ncclAllReduce(void* from, void* to, Word count, int type, int operation, void* comm, void* stream) {
    return forward(__func__, from, to, count, type, operation, comm, stream);
}
int ncclAllGather(void* from, void* to, Word count, int type, void* comm, void* stream) {
    return forward(__func__, from, to, count, type, comm, stream);
}

#define UNUSED(name) int nccl##name() { return forward(__func__); }
UNUSED(Bcast) UNUSED(Broadcast) UNUSED(CommAbort) UNUSED(CommCount) UNUSED(CommCuDevice) UNUSED(CommInitAll)
UNUSED(CommSplit) UNUSED(CommUserRank) UNUSED(Recv) UNUSED(Reduce) UNUSED(ReduceScatter) UNUSED(Send)
}
