/* Registered memory, and patterns that show which bytes went where. */
#pragma once

#include <infiniband/verbs.h>

#include "check.h"

enum {
	REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS,
};

struct buffer {
	uint8_t *data;
	size_t length;
	struct ibv_mr *mr;
};

/* Page-aligned blank memory, with a blank page on either side to catch overruns. */
uint8_t *memory_new(size_t length);

struct buffer buffer_new(struct ibv_pd *pd, size_t length, unsigned int access);
struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length);

/* A pattern depends on its seed, and does not repeat, so a misplaced packet shows. */
void fill_pattern(uint8_t *data, size_t length, uint32_t seed);
void fill_blank(uint8_t *data, size_t length);

#define CHECK_PATTERN(data, length, seed) check_pattern(__FILE__, __LINE__, data, length, seed)
#define CHECK_BLANK(data, length) check_blank(__FILE__, __LINE__, data, length)

void check_pattern(const char *file, int line, const uint8_t *data, size_t length, uint32_t seed);
void check_blank(const char *file, int line, const uint8_t *data, size_t length);
