// The TLSF virtual allocator of Vulkan Memory Allocator, as pool.c drives the pool: vma EVENTS
// BUDGET.
#define VMA_IMPLEMENTATION
#define VMA_STATIC_VULKAN_FUNCTIONS 0
#define VMA_DYNAMIC_VULKAN_FUNCTIONS 0
#include <vk_mem_alloc.h>

#include <cstdlib>
#include <vector>

extern "C" {
#include "tests/bench/programs/events.h"
#include "tests/bench/programs/loops.h"
}

static VmaVirtualBlock memory;
static const event *events;
static size_t event_count;
static std::vector<VmaVirtualAllocation> blocks;

static void replay()
{
    VmaVirtualAllocationCreateInfo wanted = {};
    wanted.alignment = EVENT_ALIGNMENT;
    for (const event *next = events; next < events + event_count; next++) {
        VkDeviceSize offset;
        if ((wanted.size = next->size))
            MUST(vmaVirtualAllocate(memory, &wanted, &blocks[next->slot], &offset) == VK_SUCCESS);
        else
            vmaVirtualFree(memory, blocks[next->slot]);
    }
}

TIMED(replay)

int main(int count, char **words)
{
    size_t size;
    MUST(count == 3);
    events = reinterpret_cast<const event *>(read_file(words[1], &size));
    event_count = size / sizeof *events;
    blocks.resize(event_count);
    VmaVirtualBlockCreateInfo whole = {};
    whole.size = std::strtoull(words[2], nullptr, 10);
    MUST(vmaCreateVirtualBlock(&whole, &memory) == VK_SUCCESS);
    const verb verbs[] = {{"replay", time_replay}, {}};
    worker_serve(verbs);
}
