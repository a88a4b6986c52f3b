// Counts the shaders that ggml gives the driver. It says which extensions an adapter has but not
// which path a call takes, and it compiles only the shaders that it runs.
//
// ggml finds every Vulkan function through `vkGetInstanceProcAddr`, and so through this one.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

atomic_int shaders, shaders_with_matrices;

enum { SPIRV_HEADER_WORDS = 5, OP_COOPERATIVE_MATRIX_MUL_ADD_KHR = 4459 };

// VkShaderModuleCreateInfo, so that no Vulkan headers are needed.
typedef struct {
    int32_t type;
    const void *next;
    uint32_t flags;
    size_t bytes;
    const uint32_t *code;
} ModuleInfo;

typedef void *Lookup(void *owner, const char *name);
static Lookup *look_up_in_device;
static int32_t (*create_module)(void *, const ModuleInfo *, const void *, void *);

static int32_t count_module(void *device, const ModuleInfo *info, const void *alloc, void *module) {
    shaders++;
    // An instruction's first word has its length and its opcode.
    for (size_t at = SPIRV_HEADER_WORDS; at < info->bytes / 4; at += info->code[at] >> 16) {
        if ((info->code[at] & 0xffff) == OP_COOPERATIVE_MATRIX_MUL_ADD_KHR) {
            shaders_with_matrices++;
            break;
        }
    }
    return create_module(device, info, alloc, module);
}

static void *watched(const char *name, void *function);

static void *watch_device(void *device, const char *name) {
    return watched(name, look_up_in_device(device, name));
}

static void *watched(const char *name, void *function) {
    if (function && strcmp(name, "vkCreateShaderModule") == 0) {
        create_module = function;
        return count_module;
    }
    if (function && strcmp(name, "vkGetDeviceProcAddr") == 0) {
        look_up_in_device = function;
        return watch_device;
    }
    return function;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    Lookup *look_up = dlsym(RTLD_NEXT, "vkGetInstanceProcAddr");
    return watched(name, look_up(instance, name));
}
