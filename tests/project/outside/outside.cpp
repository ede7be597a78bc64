#include <gpupool/clika_rt.h>

#include <iostream>
#include <string>

int main()
{
    const clika_rt_api *rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    const std::string sent = "from C++";
    std::string received(sent.size(), '?');
    clika_rt_device device;
    void *memory;
    if (rt->device_at(0, &device) || rt->allocate(device, sent.size(), &memory) ||
        rt->copy_to_device(memory, sent.data(), sent.size()) ||
        rt->copy_to_host(&received[0], memory, received.size()))
        return 1;
    std::cout << received << '\n';
}
