#include "sysfs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *line_at(int fd)
{
	static char line[256];
	ssize_t length = read(fd, line, sizeof(line));

	CHECK(length > 0 && line[length - 1] == '\n');
	line[length - 1] = '\0';
	return line;
}

const char *line_in(int folder, const char *path)
{
	note("%s", path);
	int fd = openat(folder, path, O_RDONLY);
	const char *line = line_at(fd);

	CHECK_OK(close(fd));
	return line;
}

const char *line_of(const char *path)
{
	return line_in(AT_FDCWD, path);
}

uint64_t number_of(const char *path)
{
	return strtoull(line_of(path), NULL, 10);
}

void check_text(const char *file, int line, const char *actual, const char *expected)
{
	if (!actual || strcmp(actual, expected) != 0)
		fail(file, line, "found '%s', not '%s'", actual ? actual : "(null)", expected);
}
