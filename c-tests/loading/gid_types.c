/* A stock program that prints the highest type in its GID table. An argument is a library to load
 * first, or "verb" to call one of the Ultra Ethernet verbs. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context = list && list[0] ? ibv_open_device(list[0]) : NULL;
	if (!context)
		return 1;

	if (argc > 1 && strcmp(argv[1], "verb") == 0) {
		int (*query)(struct ibv_context *, int, uint32_t, uint8_t, void *, size_t);
		uint64_t semantics[32];
		*(void **)&query = dlsym(RTLD_DEFAULT, "ibv_query_qp_semantics");
		if (!query || query(context, IBV_QPT_RC, 1, 0, semantics, sizeof(semantics)) == 0)
			return 1;
	} else if (argc > 1 && !dlopen(argv[1], RTLD_NOW)) {
		return 1;
	}

	struct ibv_gid_entry table[256];
	unsigned int highest = 0;
	for (int i = ibv_query_gid_table(context, table, 256, 0); i-- > 0;)
		if (table[i].gid_type > highest)
			highest = table[i].gid_type;
	puts(highest == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : highest ? "UET" : "none");
	return 0;
}
