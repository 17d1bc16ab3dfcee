/*
 * Preloaded, this makes the real libibverbs look like a later release that has one more slot in
 * the providers' table, under the same ABI number. NEW_SLOT says where.
 */
#include <dlfcn.h>
#include <stdlib.h>

enum { SLOTS = 128 };

void verbs_set_ops(void *context, void *const *table)
{
	void (*real)(void *, void *const *) = dlsym(RTLD_NEXT, "verbs_set_ops");
	const char *setting = getenv("NEW_SLOT");
	int new_slot = setting ? atoi(setting) : SLOTS;
	Dl_info owner;
	void *known[SLOTS];

	/* Libibverbs also calls this itself, with a static table of its real layout. */
	if (dladdr(table, &owner)) {
		real(context, table);
		return;
	}
	for (int slot = 0; slot < SLOTS; slot++)
		known[slot] = table[slot + (slot >= new_slot)];
	real(context, known);
}
