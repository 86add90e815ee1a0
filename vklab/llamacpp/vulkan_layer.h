/* What each Vulkan layer of vklab needs: a place in the loader's chain, and the way to the next layer's functions.
 *
 * A layer is one C file that defines the three names at the end of this header. vulkan_layer.py compiles it together
 * with vulkan_layer.c. No Vulkan headers are needed: the declarations come from the Python package `vulkan`.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define va_list unused_va_list /* the binding declares a va_list of its own */
#include <vulkan.cdef.h>
#undef va_list

#define EXPORT __attribute__((visibility("default")))

enum { MAX_DEVICES = 16 };

/* Devices are numbered from 0 as they are created. `object` is a VkDevice, or a queue or command buffer of one. */
unsigned device_number(const void *object);

/* The next layer's function, or the driver's. NULL if there is none. */
PFN_vkVoidFunction next_instance_function(const char *name);
PFN_vkVoidFunction next_device_function(VkDevice device, const char *name);

/* The same with the right type, for a name without its "vk". */
#define NEXT_INSTANCE_FUNCTION(name) ((PFN_vk##name)next_instance_function("vk" #name))
#define NEXT_DEVICE_FUNCTION(device, name) ((PFN_vk##name)next_device_function(device, "vk" #name))

/* A function that the program gets in place of Vulkan's. HOOK(CmdDispatch) puts CmdDispatch in vkCmdDispatch's place. */
typedef struct {
    const char *name;
    PFN_vkVoidFunction function;
} Hook;
#define HOOK(name) {"vk" #name, (PFN_vkVoidFunction)name}

/* The layer's hooks. The last entry has no name. */
extern const Hook layer_hooks[];

/* Called before an instance is created. If it returns false, the creation fails. */
bool layer_start(void);

/* Called when a device has been created, before any hook sees it. */
void layer_add_device(VkDevice device, VkPhysicalDevice adapter, const VkDeviceCreateInfo *info);
