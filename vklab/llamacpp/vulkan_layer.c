/* The loader's side of a Vulkan layer. vulkan_layer.h says what a layer gets from this file, and what it must define. */
#include "vulkan_layer.h"

#include <string.h>

/* The loader passes these in the pNext chain of a create info: a list with one link for each layer that follows. */
typedef struct Link {
    struct Link *next;
    PFN_vkGetInstanceProcAddr get_instance_function;
    PFN_vkGetDeviceProcAddr get_device_function; /* only in a device's links */
} Link;

typedef struct LoaderInfo {
    VkStructureType type;
    struct LoaderInfo *next;
    int purpose;
    Link *links;
} LoaderInfo;

enum { PURPOSE_LINKS = 0 };

static VkInstance latest_instance;
static PFN_vkGetInstanceProcAddr get_next_instance_function;

static struct {
    void *dispatch_table;
    PFN_vkGetDeviceProcAddr get_next_function;
} devices[MAX_DEVICES];
static unsigned device_count;

/* A device, its queues and its command buffers all start with a pointer to the loader's table for that device. */
static void *dispatch_table_of(const void *object) {
    return *(void *const *)object;
}

unsigned device_number(const void *object) {
    /* Search from the newest, since it may have the address that a destroyed device's table had. */
    unsigned number = device_count - 1;
    while (number > 0 && devices[number].dispatch_table != dispatch_table_of(object)) {
        number--;
    }
    return number;
}

PFN_vkVoidFunction next_instance_function(const char *name) {
    return get_next_instance_function(latest_instance, name);
}

PFN_vkVoidFunction next_device_function(VkDevice device, const char *name) {
    return devices[device_number(device)].get_next_function(device, name);
}

/* Takes the first link off the list, so that the next layer finds its own link first. */
static Link *take_link(const void *chain, VkStructureType type) {
    LoaderInfo *info = (LoaderInfo *)chain;
    while (info->type != type || info->purpose != PURPOSE_LINKS) {
        info = info->next;
    }
    Link *link = info->links;
    info->links = link->next;
    return link;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *allocator,
                               VkInstance *instance) {
    if (!layer_start()) {
        return VK_ERROR_INITIALIZATION_FAILED;
    }
    const Link *link = take_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
    get_next_instance_function = link->get_instance_function;
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)get_next_instance_function(NULL, "vkCreateInstance");
    VkResult result = create(info, allocator, instance);
    if (result == VK_SUCCESS) {
        latest_instance = *instance;
    }
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice adapter, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *allocator, VkDevice *device) {
    if (device_count == MAX_DEVICES) {
        return VK_ERROR_TOO_MANY_OBJECTS;
    }
    const Link *link = take_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    PFN_vkCreateDevice create = (PFN_vkCreateDevice)link->get_instance_function(latest_instance, "vkCreateDevice");
    VkResult result = create(adapter, info, allocator, device);
    if (result != VK_SUCCESS) {
        return result;
    }
    devices[device_count].dispatch_table = dispatch_table_of(*device);
    devices[device_count].get_next_function = link->get_device_function;
    device_count++;
    layer_add_device(*device, adapter, info);
    return VK_SUCCESS;
}

/* The layer's hook of this name, or else `next`. A function that the driver lacks is not hooked. */
static PFN_vkVoidFunction hooked(const char *name, PFN_vkVoidFunction next) {
    if (!next) {
        return NULL;
    }
    for (const Hook *hook = layer_hooks; hook->name; hook++) {
        if (strcmp(hook->name, name) == 0) {
            return hook->function;
        }
    }
    return next;
}

/* The manifest that vulkan_layer.py writes names these two as vkGetDeviceProcAddr and vkGetInstanceProcAddr. */

EXPORT PFN_vkVoidFunction vklab_device_function(VkDevice device, const char *name) {
    if (strcmp(name, "vkGetDeviceProcAddr") == 0) {
        return (PFN_vkVoidFunction)vklab_device_function;
    }
    return hooked(name, next_device_function(device, name));
}

EXPORT PFN_vkVoidFunction vklab_instance_function(VkInstance instance, const char *name) {
    if (strcmp(name, "vkGetInstanceProcAddr") == 0) {
        return (PFN_vkVoidFunction)vklab_instance_function;
    }
    if (strcmp(name, "vkGetDeviceProcAddr") == 0) {
        return (PFN_vkVoidFunction)vklab_device_function;
    }
    if (strcmp(name, "vkCreateInstance") == 0) {
        return (PFN_vkVoidFunction)CreateInstance;
    }
    if (strcmp(name, "vkCreateDevice") == 0) {
        return (PFN_vkVoidFunction)CreateDevice;
    }
    if (!get_next_instance_function) {
        return NULL;
    }
    return hooked(name, get_next_instance_function(instance, name));
}
