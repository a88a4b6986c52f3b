// usage: compile.exe fxc|dxc LIBRARY.dll FILE.hlsl
// Compiles a compute shader with the calls and flags of wgpu's DirectX 12 backend.
// Prints the seconds of CPU time that it took, or else the compiler's errors.

#define COBJMACROS
#include <windows.h>

#include <d3dcompiler.h>
#include <stdbool.h>
#include <stdio.h>

// MinGW has no dxcapi.h. These are the parts of it that are used.
typedef struct {
    const void *text;
    SIZE_T size;
    UINT code_page;
} DxcBuffer;

typedef struct DxcResult {
    struct {
        void *of_iunknown[3];
        HRESULT (*GetStatus)(struct DxcResult *, HRESULT *);
        void *GetResult;
        // Its IDxcBlob starts as an ID3DBlob does.
        HRESULT (*GetErrorBuffer)(struct DxcResult *, ID3DBlob **);
    } *methods;
} DxcResult;

typedef struct DxcCompiler {
    struct {
        void *of_iunknown[3];
        HRESULT (*Compile)(struct DxcCompiler *, const DxcBuffer *, LPCWSTR *, UINT32, void *includes,
                           REFIID, DxcResult **);
    } *methods;
} DxcCompiler;

typedef HRESULT (*DxcCreateInstance)(REFCLSID, REFIID, DxcCompiler **);

static const GUID CLSID_DxcCompiler = {
    0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID IID_IDxcCompiler3 = {
    0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID IID_IDxcResult = {
    0x58346cda, 0xdde7, 0x4497, {0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59}};

static void require(bool holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "compile.exe: %s\n", otherwise);
        exit(2);
    }
}

static bool contains(ID3DBlob *blob, const char *text) {
    const char *bytes = ID3D10Blob_GetBufferPointer(blob);
    for (size_t at = 0; at + strlen(text) <= ID3D10Blob_GetBufferSize(blob); at++) {
        if (memcmp(bytes + at, text, strlen(text)) == 0) return true;
    }
    return false;
}

static bool fxc(HMODULE library, DxcBuffer source, ID3DBlob **errors) {
    pD3DCompile compile = (void *)GetProcAddress(library, "D3DCompile");
    require(compile, "the library is not FXC");
    ID3DBlob *code;
    if (FAILED(compile(source.text, source.size, "shader", NULL, NULL, "main", "cs_5_1",
                       D3DCOMPILE_ENABLE_STRICTNESS, 0, &code, errors))) {
        return false;
    }
    // Wine has a library of the same name, which accepts other shaders. Each signs its output.
    require(contains(code, "Microsoft (R) HLSL Shader Compiler"), "this is not Microsoft's FXC");
    return true;
}

static bool dxc(HMODULE library, DxcBuffer source, ID3DBlob **errors) {
    DxcCreateInstance create = (void *)GetProcAddress(library, "DxcCreateInstance");
    DxcCompiler *compiler;
    require(create && SUCCEEDED(create(&CLSID_DxcCompiler, &IID_IDxcCompiler3, &compiler)),
            "the library is not DXC");
    LPCWSTR flags[] = {L"-E",   L"main",         L"-T",   L"cs_6_6",             L"-HV",
                       L"2018", L"-no-warnings", L"-Ges", L"-enable-16bit-types"};
    DxcResult *result;
    HRESULT status;
    require(SUCCEEDED(compiler->methods->Compile(compiler, &source, flags, ARRAYSIZE(flags), NULL,
                                                 &IID_IDxcResult, &result)) &&
                SUCCEEDED(result->methods->GetStatus(result, &status)) &&
                SUCCEEDED(result->methods->GetErrorBuffer(result, errors)),
            "DXC gave no result");
    // wgpu takes any message as a failure. An empty one may hold its terminator.
    return SUCCEEDED(status) && (!*errors || ID3D10Blob_GetBufferSize(*errors) <= 1);
}

static DxcBuffer read_source(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "cannot open the shader");
    size_t size = ftell(file);
    char *text = malloc(size);
    rewind(file);
    require(text && fread(text, 1, size, file) == size, "cannot read the shader");
    fclose(file);
    return (DxcBuffer){text, size, CP_UTF8};
}

// Unlike the time on the clock, it changes little with the machine's load.
static double cpu_seconds(void) {
    FILETIME start, end, kernel, user;
    GetProcessTimes(GetCurrentProcess(), &start, &end, &kernel, &user);
    return (user.dwHighDateTime * 0x1p32 + user.dwLowDateTime) * 1e-7;
}

int main(int count, char **arguments) {
    require(count == 4, "usage: compile.exe fxc|dxc LIBRARY.dll FILE.hlsl");
    // DXC finds its validator in its own folder.
    HMODULE library = LoadLibraryExA(arguments[2], NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
    require(library, "cannot load the library");
    DxcBuffer source = read_source(arguments[3]);
    ID3DBlob *errors = NULL;
    double start = cpu_seconds();
    bool compiled = (strcmp(arguments[1], "fxc") == 0 ? fxc : dxc)(library, source, &errors);
    if (compiled) {
        printf("%.2f\n", cpu_seconds() - start);
    } else if (errors) {
        printf("%.*s\n", (int)ID3D10Blob_GetBufferSize(errors),
               (char *)ID3D10Blob_GetBufferPointer(errors));
    }
    return !compiled;
}
