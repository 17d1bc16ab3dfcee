// The header in C++17, where the new calls need C linkage.
#include "layout.h"

#include <ferrule/faults.h>
#include <memory>

int main()
{
	std::unique_ptr<ibv_device *, decltype(&ibv_free_device_list)> devices(
		ibv_get_device_list(nullptr), ibv_free_device_list);
	ibv_context *context = devices && *devices ? ibv_open_device(*devices) : nullptr;
	if (!context || ferrule_fault_clear(nullptr, nullptr))
		return 1;

	ibv_job_attr attr{};
	attr.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES;
	attr.max_addr_entries = 1;
	ibv_job *job = ibv_alloc_job(context, &attr, nullptr);
	return !job || ibv_dealloc_job(job) || ibv_close_device(context);
}
