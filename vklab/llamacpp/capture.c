/* A Vulkan layer that shows what a compute program does, and can replace its shaders. capture.py builds and reads it.
 *
 * Everything goes through the folder $VKLAB_CAPTURE:
 *   log          a line for each module, pipeline and name; while recording, also for each command
 *   HASH.spv     each module as the program gave it
 *   HASH.swap    if this exists when that module is created, the driver gets it instead
 *
 * It needs no Vulkan headers: the declarations come from the Python package `vulkan`.
 */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define va_list unused_va_list /* the binding declares its own */
#include <vulkan.cdef.h>

#define EXPORT __attribute__((visibility("default")))
#define ID(handle) ((uint64_t)(handle))
enum { MAX_DEVICES = 16, MAX_STAMPS = 16384, MAX_PATH = 4096 };

/* The loader's link to the next layer. For an instance, only the first function is of use. */
typedef struct Link {
    struct Link *next;
    PFN_vkGetInstanceProcAddr instance_function;
    PFN_vkGetDeviceProcAddr device_function;
} Link;
typedef struct LinkInfo {
    VkStructureType type;
    struct LinkInfo *next;
    int purpose; /* 0 for a link */
    Link *link;
} LinkInfo;

#define WRAPPED(X)                                                                                  \
    X(GetDeviceProcAddr) X(CreateShaderModule) X(CreateComputePipelines) X(SetDebugUtilsObjectNameEXT) \
    X(CmdBindPipeline) X(CmdPipelineBarrier) X(CmdDispatch) X(EndCommandBuffer)
#define CALLED(X) WRAPPED(X) X(CreateQueryPool) X(CmdResetQueryPool) X(CmdWriteTimestamp) X(GetQueryPoolResults)

typedef struct {
    void *key;
    VkDevice handle;
    VkQueryPool stamps;
#define DECLARE(name) PFN_vk##name name;
    CALLED(DECLARE)
} Device;

static Device devices[MAX_DEVICES];
static unsigned device_count;
static PFN_vkGetInstanceProcAddr next_instance_function;
static VkInstance last_instance;
static FILE *log_file;

/* A recording is of one thread's commands for one device. */
static enum { OFF, EACH_COMMAND_BUFFER, EACH_DISPATCH } recording;
static Device *recorded_device;
static VkCommandBuffer recorded_commands;
static uint32_t stamp_count;

/* A device and its command buffers start with the same pointer. A newer device may reuse a destroyed one's. */
static Device *device_of(const void *object) {
    Device *device = devices + device_count - 1;
    while (device > devices && device->key != *(void *const *)object) device--;
    return device;
}

static FILE *open_in_folder(const char *name, const char *mode) {
    char path[MAX_PATH];
    const char *folder = getenv("VKLAB_CAPTURE");
    return folder && snprintf(path, sizeof path, "%s/%s", folder, name) < MAX_PATH ? fopen(path, mode) : NULL;
}

static FILE *open_module(uint64_t hash, const char *suffix, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, "%016" PRIx64 ".%s", hash, suffix);
    return open_in_folder(name, mode);
}

/* Takes this layer's link off the chain. */
static Link *take_link(const void *chain, VkStructureType type) {
    LinkInfo *info = (LinkInfo *)chain;
    while (info->type != type || info->purpose) info = info->next;
    Link *link = info->link;
    info->link = link->next;
    return link;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *memory, VkInstance *out) {
    if (!log_file && !(log_file = open_in_folder("log", "a"))) return VK_ERROR_INITIALIZATION_FAILED;
    next_instance_function = take_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO)->instance_function;
    VkResult result = ((PFN_vkCreateInstance)next_instance_function(NULL, "vkCreateInstance"))(info, memory, out);
    if (result == VK_SUCCESS) last_instance = *out;
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice adapter, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *memory, VkDevice *out) {
    if (device_count == MAX_DEVICES) return VK_ERROR_TOO_MANY_OBJECTS;
    Link *link = take_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    PFN_vkCreateDevice create = (PFN_vkCreateDevice)link->instance_function(last_instance, "vkCreateDevice");
    VkResult result = create(adapter, info, memory, out);
    if (result != VK_SUCCESS) return result;
    Device *device = devices + device_count;
    *device = (Device){.key = *(void **)*out, .handle = *out};
#define LOAD(name) device->name = (PFN_vk##name)link->device_function(*out, "vk" #name);
    CALLED(LOAD)
    device->GetDeviceProcAddr = link->device_function;
    device->SetDebugUtilsObjectNameEXT = /* it belongs to an extension of the instance */
        (PFN_vkSetDebugUtilsObjectNameEXT)link->instance_function(last_instance, "vkSetDebugUtilsObjectNameEXT");
    device_count++;
    VkPhysicalDeviceProperties properties;
    ((PFN_vkGetPhysicalDeviceProperties)link->instance_function(last_instance, "vkGetPhysicalDeviceProperties"))(
        adapter, &properties);
    fprintf(log_file, "tick_fs %" PRIu64 "\n", (uint64_t)(1e6 * properties.limits.timestampPeriod));
    return result;
}

static VkResult CreateShaderModule(VkDevice handle, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *memory, VkShaderModule *out) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < info->codeSize; i++) hash = (hash ^ ((const uint8_t *)info->pCode)[i]) * 0x100000001b3;
    FILE *file = open_module(hash, "spv", "wb");
    if (!file) return VK_ERROR_INITIALIZATION_FAILED;
    int failed = fwrite(info->pCode, 1, info->codeSize, file) != info->codeSize;
    failed |= fclose(file);

    VkShaderModuleCreateInfo used = *info;
    uint32_t *swap = NULL;
    if ((file = open_module(hash, "swap", "rb"))) {
        fseek(file, 0, SEEK_END);
        used.codeSize = (size_t)ftell(file);
        used.pCode = swap = malloc(used.codeSize);
        rewind(file);
        failed |= !swap || fread(swap, 1, used.codeSize, file) != used.codeSize;
        fclose(file);
    }
    VkResult result =
        failed ? VK_ERROR_INITIALIZATION_FAILED : device_of(handle)->CreateShaderModule(handle, &used, memory, out);
    if (result == VK_SUCCESS)
        fprintf(log_file, "module %" PRIu64 " %016" PRIx64 ".%s\n", ID(*out), hash, swap ? "swap" : "spv");
    free(swap);
    return result;
}

static void log_pipeline(VkDevice device, VkPipeline pipeline, const VkPipelineShaderStageCreateInfo *stage) {
    uint32_t subgroup_size = 0;
    for (const VkBaseInStructure *entry = stage->pNext; entry; entry = entry->pNext)
        if (entry->sType == VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO)
            subgroup_size = ((const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo *)entry)->requiredSubgroupSize;
    flockfile(log_file); /* pipelines are compiled side by side */
    fprintf(log_file, "pipeline %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu32, ID(pipeline), ID(device),
            ID(stage->module), subgroup_size);
    const VkSpecializationInfo *constants = stage->pSpecializationInfo;
    for (uint32_t i = 0; constants && i < constants->mapEntryCount; i++) {
        const VkSpecializationMapEntry *entry = constants->pMapEntries + i;
        uint64_t value = 0;
        memcpy(&value, (const char *)constants->pData + entry->offset, entry->size < 8 ? entry->size : 8);
        fprintf(log_file, " %" PRIu32 " %" PRIu64, entry->constantID, value);
    }
    fputc('\n', log_file);
    fflush(log_file);
    funlockfile(log_file);
}

static VkResult CreateComputePipelines(VkDevice handle, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *memory,
                                       VkPipeline *out) {
    VkComputePipelineCreateInfo used[count];
    memcpy(used, infos, sizeof used);
    for (uint32_t i = 0; i < count; i++)
        if (getenv("VKLAB_MACHINE_CODE") && used[i].flags & VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)
            used[i].flags |= VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
    const int aloud = getenv("VKLAB_VALIDATE") != NULL; /* after a hang or a crash, the last line says where */
    if (aloud) fputs("The driver begins to compile a pipeline.\n", stderr);
    VkResult result = device_of(handle)->CreateComputePipelines(handle, cache, count, used, memory, out);
    if (aloud) fputs("The driver has compiled it.\n", stderr);
    for (uint32_t i = 0; result == VK_SUCCESS && i < count; i++) log_pipeline(handle, out[i], &infos[i].stage);
    return result;
}

static VkResult SetDebugUtilsObjectNameEXT(VkDevice handle, const VkDebugUtilsObjectNameInfoEXT *info) {
    if (info->objectType == VK_OBJECT_TYPE_PIPELINE && info->pObjectName) {
        fprintf(log_file, "name %" PRIu64 " %s\n", info->objectHandle, info->pObjectName);
        fflush(log_file);
    }
    return device_of(handle)->SetDebugUtilsObjectNameEXT(handle, info);
}

/* Notes the time at which all earlier commands have finished. */
static void stamp(Device *device, VkCommandBuffer commands, const char *kind) {
    if (!device->stamps) {
        VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                      .queryCount = MAX_STAMPS};
        if (device->CreateQueryPool(device->handle, &info, NULL, &device->stamps) != VK_SUCCESS) return;
    }
    if (!stamp_count) device->CmdResetQueryPool(commands, device->stamps, 0, MAX_STAMPS);
    if (stamp_count < MAX_STAMPS)
        device->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, device->stamps, stamp_count);
    stamp_count++;
    recorded_device = device;
    fprintf(log_file, "%s\n", kind);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
    if (recording == EACH_DISPATCH) fprintf(log_file, "bind %" PRIu64 "\n", ID(pipeline));
    device_of(commands)->CmdBindPipeline(commands, point, pipeline);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after,
                               VkDependencyFlags flags, uint32_t count, const VkMemoryBarrier *barriers,
                               uint32_t buffer_count, const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                               const VkImageMemoryBarrier *images) {
    if (recording == EACH_DISPATCH) fputs("barrier\n", log_file);
    device_of(commands)->CmdPipelineBarrier(commands, before, after, flags, count, barriers, buffer_count, buffers,
                                            image_count, images);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    Device *device = device_of(commands);
    if (recording && commands != recorded_commands) stamp(device, recorded_commands = commands, "begin");
    device->CmdDispatch(commands, x, y, z);
    if (recording == EACH_DISPATCH) {
        fprintf(log_file, "dispatch %" PRIu32 " %" PRIu32 " %" PRIu32 "\n", x, y, z);
        stamp(device, commands, "end");
    }
}

static VkResult EndCommandBuffer(VkCommandBuffer commands) {
    Device *device = device_of(commands);
    if (commands == recorded_commands) {
        if (recording == EACH_COMMAND_BUFFER) stamp(device, commands, "end");
        recorded_commands = NULL;
    }
    return device->EndCommandBuffer(commands);
}

EXPORT void vklab_record(int each_dispatch) {
    recording = each_dispatch ? EACH_DISPATCH : EACH_COMMAND_BUFFER;
    stamp_count = 0;
}

/* Call this once the recorded work has run. Logs a tick for each "begin" and "end", or none if they cannot be had. */
EXPORT void vklab_stop(void) {
    static uint64_t ticks[MAX_STAMPS];
    const Device *device = recorded_device;
    recording = OFF;
    fputs("ticks", log_file);
    if (stamp_count && stamp_count <= MAX_STAMPS &&
        device->GetQueryPoolResults(device->handle, device->stamps, 0, stamp_count, sizeof ticks, ticks, sizeof *ticks,
                                    VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT) == VK_SUCCESS)
        for (uint32_t i = 0; i < stamp_count; i++) fprintf(log_file, " %" PRIu64, ticks[i]);
    fputc('\n', log_file);
    fflush(log_file);
}

#define OFFER(function) \
    if (!strcmp(name, "vk" #function)) return (PFN_vkVoidFunction)function;

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice handle, const char *name) {
    PFN_vkVoidFunction next = device_of(handle)->GetDeviceProcAddr(handle, name);
    if (next) { WRAPPED(OFFER) }
    return next;
}

EXPORT PFN_vkVoidFunction vklab_device_function(VkDevice handle, const char *name) {
    return GetDeviceProcAddr(handle, name);
}

EXPORT PFN_vkVoidFunction vklab_instance_function(VkInstance instance, const char *name) {
    OFFER(CreateInstance) OFFER(CreateDevice) OFFER(GetDeviceProcAddr) OFFER(SetDebugUtilsObjectNameEXT)
    if (!strcmp(name, "vkGetInstanceProcAddr")) return (PFN_vkVoidFunction)vklab_instance_function;
    return next_instance_function ? next_instance_function(instance, name) : NULL;
}
