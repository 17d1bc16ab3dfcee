#include "buffer.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BLANK = 0xee };

uint8_t *memory_new(size_t length)
{
	size_t page = sysconf(_SC_PAGESIZE), total = page + length + page;
	uint8_t *memory = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
			       0);
	CHECK(memory != MAP_FAILED);
	fill_blank(memory, total);
	return memory + page;
}

struct buffer buffer_new(struct ibv_pd *pd, size_t length, unsigned int access)
{
	uint8_t *data = memory_new(length);
	return (struct buffer){ data, length, MUST(ibv_reg_mr(pd, data, length, access)) };
}

struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)buffer->data + offset, length, buffer->mr->lkey };
}

/* Never BLANK, so a byte that was not written cannot pass for one that was. */
static uint8_t pattern_byte(size_t offset, uint32_t seed)
{
	uint32_t mixed = ((uint32_t)offset + seed * 0x01000193u) * 0x9e3779b1u;
	return ((mixed ^ mixed >> 15) * 0x85ebca6bu) >> 25;
}

void fill_pattern(uint8_t *data, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		data[i] = pattern_byte(i, seed);
}

void fill_blank(uint8_t *data, size_t length)
{
	memset(data, BLANK, length);
}

void check_pattern(const char *file, int line, const uint8_t *data, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		if (data[i] != pattern_byte(i, seed))
			fail(file, line, "byte %zu of %zu is %#x, not %#x", i, length, data[i],
			     pattern_byte(i, seed));
}

void check_blank(const char *file, int line, const uint8_t *data, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (data[i] != BLANK)
			fail(file, line, "byte %zu of %zu was overwritten with %#x", i, length,
			     data[i]);
}
