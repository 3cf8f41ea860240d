// Enough of cuBLAS for torch to hand out its handles, and to allocate a workspace for each handle and stream.

extern "C" {
int cublasCreate_v2(void** handle) { return *handle = new char, 0; }
int cublasDestroy_v2(void* handle) { return delete static_cast<char*>(handle), 0; }
int cublasSetStream_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasSetMathMode() { return 0; }
}
