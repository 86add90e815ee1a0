/* A Vulkan layer that shows what a compute program does, and can replace its shaders. capture.py reads what it writes.
 *
 * Everything goes through the folder $VKLAB_CAPTURE:
 *   HASH.spv     each shader module as the program gave it
 *   HASH.swap    if this exists when that module is created, the driver gets it instead
 *   log          one line for each event
 *
 * These lines are always logged. Handles are decimal numbers.
 *   module HANDLE FILE
 *   pipeline HANDLE DEVICE MODULE SUBGROUP_SIZE [CONSTANT_ID VALUE]...
 *   name PIPELINE TEXT
 * These are logged between vklab_start and vklab_stop:
 *   bind PIPELINE, barrier, dispatch X Y Z       only if each dispatch is recorded
 *   begin, end                                   a timestamp is written; an `end` closes the time since the one before
 *   ticks TICK_FS VALID_BITS TICK...             the value of each of those timestamps
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "vulkan_layer.h"

#define NUMBER(handle) ((uint64_t)(handle))

enum { MAX_TIMESTAMPS = 16384, MAX_PATH = 4096, MAX_QUEUE_FAMILIES = 32 };

typedef struct {
    VkDevice handle;
    uint64_t tick_fs;        /* the length of a timestamp's tick, in femtoseconds */
    uint32_t timestamp_bits; /* how many of a timestamp's bits are valid; 0 if there are no timestamps */
    VkQueryPool timestamps;  /* created on first use */

    /* The next layer's functions. */
    PFN_vkCreateShaderModule CreateShaderModule;
    PFN_vkCreateComputePipelines CreateComputePipelines;
    PFN_vkSetDebugUtilsObjectNameEXT SetDebugUtilsObjectNameEXT;
    PFN_vkCmdBindPipeline CmdBindPipeline;
    PFN_vkCmdPipelineBarrier CmdPipelineBarrier;
    PFN_vkCmdDispatch CmdDispatch;
    PFN_vkEndCommandBuffer EndCommandBuffer;
    PFN_vkCreateQueryPool CreateQueryPool;
    PFN_vkCmdResetQueryPool CmdResetQueryPool;
    PFN_vkCmdWriteTimestamp CmdWriteTimestamp;
    PFN_vkGetQueryPoolResults GetQueryPoolResults;
} Device;

static Device devices[MAX_DEVICES];
static FILE *log_file;

/* A recording covers one thread's commands for one device. */
static struct {
    enum { OFF, EACH_COMMAND_BUFFER, EACH_DISPATCH } mode;
    Device *device;
    VkCommandBuffer commands; /* the one that is being filled, once it has a dispatch */
    uint32_t timestamp_count;
} recording;

static Device *device_of(const void *object) {
    return &devices[device_number(object)];
}

static FILE *open_in_folder(const char *name, const char *mode) {
    const char *folder = getenv("VKLAB_CAPTURE");
    char path[MAX_PATH];
    if (!folder || snprintf(path, sizeof path, "%s/%s", folder, name) >= MAX_PATH) {
        return NULL;
    }
    return fopen(path, mode);
}

/* ---- Starting ---- */

bool layer_start(void) {
    if (!log_file) {
        log_file = open_in_folder("log", "a");
    }
    return log_file != NULL;
}

/* The fewest valid bits among the queue families on which this device can dispatch. */
static uint32_t timestamp_bits(VkPhysicalDevice adapter, const VkDeviceCreateInfo *info) {
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t family_count = MAX_QUEUE_FAMILIES;
    NEXT_INSTANCE_FUNCTION(GetPhysicalDeviceQueueFamilyProperties)(adapter, &family_count, families);

    uint32_t bits = 64;
    for (uint32_t i = 0; i < info->queueCreateInfoCount; i++) {
        uint32_t family = info->pQueueCreateInfos[i].queueFamilyIndex;
        bool can_dispatch = family < family_count && (families[family].queueFlags & VK_QUEUE_COMPUTE_BIT);
        if (can_dispatch && families[family].timestampValidBits < bits) {
            bits = families[family].timestampValidBits;
        }
    }
    return bits;
}

void layer_add_device(VkDevice handle, VkPhysicalDevice adapter, const VkDeviceCreateInfo *info) {
    VkPhysicalDeviceProperties properties;
    NEXT_INSTANCE_FUNCTION(GetPhysicalDeviceProperties)(adapter, &properties);
    *device_of(handle) = (Device){
        .handle = handle,
        .tick_fs = (uint64_t)(1e6 * properties.limits.timestampPeriod),
        .timestamp_bits = timestamp_bits(adapter, info),
        .CreateShaderModule = NEXT_DEVICE_FUNCTION(handle, CreateShaderModule),
        .CreateComputePipelines = NEXT_DEVICE_FUNCTION(handle, CreateComputePipelines),
        .SetDebugUtilsObjectNameEXT = NEXT_INSTANCE_FUNCTION(SetDebugUtilsObjectNameEXT), /* an instance extension */
        .CmdBindPipeline = NEXT_DEVICE_FUNCTION(handle, CmdBindPipeline),
        .CmdPipelineBarrier = NEXT_DEVICE_FUNCTION(handle, CmdPipelineBarrier),
        .CmdDispatch = NEXT_DEVICE_FUNCTION(handle, CmdDispatch),
        .EndCommandBuffer = NEXT_DEVICE_FUNCTION(handle, EndCommandBuffer),
        .CreateQueryPool = NEXT_DEVICE_FUNCTION(handle, CreateQueryPool),
        .CmdResetQueryPool = NEXT_DEVICE_FUNCTION(handle, CmdResetQueryPool),
        .CmdWriteTimestamp = NEXT_DEVICE_FUNCTION(handle, CmdWriteTimestamp),
        .GetQueryPoolResults = NEXT_DEVICE_FUNCTION(handle, GetQueryPoolResults),
    };
}

/* ---- Shader modules ---- */

/* FNV-1a */
static uint64_t hash_of(const void *data, size_t size) {
    const uint8_t *bytes = data;
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++) {
        hash = (hash ^ bytes[i]) * 0x100000001b3;
    }
    return hash;
}

static bool write_file(const char *name, const void *data, size_t size) {
    FILE *file = open_in_folder(name, "wb");
    if (!file) {
        return false;
    }
    bool is_written = fwrite(data, 1, size, file) == size;
    return fclose(file) == 0 && is_written;
}

/* The file's contents, which the caller frees, or NULL. */
static uint32_t *read_all(FILE *file, size_t *size) {
    fseek(file, 0, SEEK_END);
    *size = (size_t)ftell(file);
    rewind(file);
    uint32_t *contents = malloc(*size);
    if (contents && fread(contents, 1, *size, file) != *size) {
        free(contents);
        return NULL;
    }
    return contents;
}

static VkResult CreateShaderModule(VkDevice handle, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *allocator, VkShaderModule *module) {
    uint64_t hash = hash_of(info->pCode, info->codeSize);
    char original_name[32];
    char swap_name[32];
    snprintf(original_name, sizeof original_name, "%016" PRIx64 ".spv", hash);
    snprintf(swap_name, sizeof swap_name, "%016" PRIx64 ".swap", hash);
    if (!write_file(original_name, info->pCode, info->codeSize)) {
        return VK_ERROR_INITIALIZATION_FAILED;
    }

    VkShaderModuleCreateInfo used = *info;
    uint32_t *swapped_code = NULL;
    FILE *swap_file = open_in_folder(swap_name, "rb");
    if (swap_file) {
        swapped_code = read_all(swap_file, &used.codeSize);
        fclose(swap_file);
        if (!swapped_code) {
            return VK_ERROR_INITIALIZATION_FAILED;
        }
        used.pCode = swapped_code;
    }

    VkResult result = device_of(handle)->CreateShaderModule(handle, &used, allocator, module);
    if (result == VK_SUCCESS) {
        fprintf(log_file, "module %" PRIu64 " %s\n", NUMBER(*module), swapped_code ? swap_name : original_name);
    }
    free(swapped_code);
    return result;
}

/* ---- Pipelines ---- */

/* 0 if the size is left to the driver. */
static uint32_t required_subgroup_size(const VkPipelineShaderStageCreateInfo *stage) {
    for (const VkBaseInStructure *entry = stage->pNext; entry; entry = entry->pNext) {
        if (entry->sType == VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO) {
            return ((const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo *)entry)->requiredSubgroupSize;
        }
    }
    return 0;
}

static void log_constants(const VkSpecializationInfo *constants) {
    for (uint32_t i = 0; i < constants->mapEntryCount; i++) {
        const VkSpecializationMapEntry *entry = &constants->pMapEntries[i];
        uint64_t value = 0;
        size_t size = entry->size < sizeof value ? entry->size : sizeof value;
        memcpy(&value, (const char *)constants->pData + entry->offset, size);
        fprintf(log_file, " %" PRIu32 " %" PRIu64, entry->constantID, value);
    }
}

static void log_pipeline(VkDevice handle, VkPipeline pipeline, const VkPipelineShaderStageCreateInfo *stage) {
    flockfile(log_file); /* ggml compiles pipelines in several threads */
    fprintf(log_file, "pipeline %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu32, NUMBER(pipeline), NUMBER(handle),
            NUMBER(stage->module), required_subgroup_size(stage));
    if (stage->pSpecializationInfo) {
        log_constants(stage->pSpecializationInfo);
    }
    fputc('\n', log_file);
    fflush(log_file);
    funlockfile(log_file);
}

/* In a check or a triage, the last line on stderr shows whether a hang or a crash was in the driver's compiler. */
static void announce(const char *message) {
    if (getenv("VKLAB_VALIDATE")) {
        fputs(message, stderr);
    }
}

static VkResult CreateComputePipelines(VkDevice handle, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *allocator,
                                       VkPipeline *pipelines) {
    VkComputePipelineCreateInfo used[count];
    memcpy(used, infos, sizeof used);
    for (uint32_t i = 0; i < count; i++) {
        /* A program that asks for statistics has enabled the extension that also keeps the machine code. */
        if (getenv("VKLAB_MACHINE_CODE") && (used[i].flags & VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)) {
            used[i].flags |= VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
        }
    }

    announce("The driver begins to compile a pipeline.\n");
    VkResult result = device_of(handle)->CreateComputePipelines(handle, cache, count, used, allocator, pipelines);
    announce("The driver has compiled it.\n");

    if (result == VK_SUCCESS) {
        for (uint32_t i = 0; i < count; i++) {
            log_pipeline(handle, pipelines[i], &infos[i].stage);
        }
    }
    return result;
}

static VkResult SetDebugUtilsObjectNameEXT(VkDevice handle, const VkDebugUtilsObjectNameInfoEXT *info) {
    if (info->objectType == VK_OBJECT_TYPE_PIPELINE && info->pObjectName) {
        fprintf(log_file, "name %" PRIu64 " %s\n", info->objectHandle, info->pObjectName);
        fflush(log_file);
    }
    return device_of(handle)->SetDebugUtilsObjectNameEXT(handle, info);
}

/* ---- Commands ---- */

static bool can_write_timestamps(Device *device) {
    if (device->timestamp_bits == 0) {
        return false;
    }
    if (device->timestamps) {
        return true;
    }
    VkQueryPoolCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
        .queryType = VK_QUERY_TYPE_TIMESTAMP,
        .queryCount = MAX_TIMESTAMPS,
    };
    return device->CreateQueryPool(device->handle, &info, NULL, &device->timestamps) == VK_SUCCESS;
}

/* Notes the time at which all earlier commands have finished. `kind` is "begin" or "end". */
static void write_timestamp(Device *device, VkCommandBuffer commands, const char *kind) {
    if (!can_write_timestamps(device)) {
        return;
    }
    if (recording.timestamp_count == 0) {
        device->CmdResetQueryPool(commands, device->timestamps, 0, MAX_TIMESTAMPS);
    }
    if (recording.timestamp_count < MAX_TIMESTAMPS) {
        device->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, device->timestamps,
                                  recording.timestamp_count);
    }
    recording.timestamp_count++; /* also past the limit, which log_ticks then notices */
    recording.device = device;
    fprintf(log_file, "%s\n", kind);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint bind_point, VkPipeline pipeline) {
    if (recording.mode == EACH_DISPATCH) {
        fprintf(log_file, "bind %" PRIu64 "\n", NUMBER(pipeline));
    }
    device_of(commands)->CmdBindPipeline(commands, bind_point, pipeline);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after,
                               VkDependencyFlags flags, uint32_t memory_count, const VkMemoryBarrier *memory,
                               uint32_t buffer_count, const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                               const VkImageMemoryBarrier *images) {
    if (recording.mode == EACH_DISPATCH) {
        fputs("barrier\n", log_file);
    }
    device_of(commands)->CmdPipelineBarrier(commands, before, after, flags, memory_count, memory, buffer_count, buffers,
                                            image_count, images);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    Device *device = device_of(commands);
    if (recording.mode != OFF && commands != recording.commands) {
        recording.commands = commands;
        write_timestamp(device, commands, "begin");
    }
    device->CmdDispatch(commands, x, y, z);
    if (recording.mode == EACH_DISPATCH) {
        fprintf(log_file, "dispatch %" PRIu32 " %" PRIu32 " %" PRIu32 "\n", x, y, z);
        write_timestamp(device, commands, "end");
    }
}

static VkResult EndCommandBuffer(VkCommandBuffer commands) {
    Device *device = device_of(commands);
    if (commands == recording.commands) {
        if (recording.mode == EACH_COMMAND_BUFFER) {
            write_timestamp(device, commands, "end");
        }
        recording.commands = NULL;
    }
    return device->EndCommandBuffer(commands);
}

const Hook layer_hooks[] = {
    HOOK(CreateShaderModule), HOOK(CreateComputePipelines), HOOK(SetDebugUtilsObjectNameEXT), HOOK(CmdBindPipeline),
    HOOK(CmdPipelineBarrier), HOOK(CmdDispatch),            HOOK(EndCommandBuffer),           {NULL, NULL},
};

/* ---- What capture.py calls ---- */

/* Waits for the recording's timestamps, and logs them. It logs nothing if any of them is missing. */
static void log_ticks(void) {
    static uint64_t ticks[MAX_TIMESTAMPS];
    const Device *device = recording.device;
    const uint32_t count = recording.timestamp_count;
    if (count == 0 || count > MAX_TIMESTAMPS) {
        return;
    }
    VkResult result = device->GetQueryPoolResults(device->handle, device->timestamps, 0, count, sizeof ticks, ticks,
                                                  sizeof ticks[0], VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
    if (result != VK_SUCCESS) {
        return;
    }
    fprintf(log_file, "ticks %" PRIu64 " %" PRIu32, device->tick_fs, device->timestamp_bits);
    for (uint32_t i = 0; i < count; i++) {
        fprintf(log_file, " %" PRIu64, ticks[i]);
    }
    fputc('\n', log_file);
}

EXPORT void vklab_start(int each_dispatch) {
    recording.mode = each_dispatch ? EACH_DISPATCH : EACH_COMMAND_BUFFER;
    recording.timestamp_count = 0;
}

/* Ask for the ticks only if the recorded work has run. Otherwise the wait for them would never end. */
EXPORT void vklab_stop(int with_ticks) {
    recording.mode = OFF;
    if (with_ticks) {
        log_ticks();
    }
    fflush(log_file);
}
