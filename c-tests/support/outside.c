#include "outside.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { LINE = 1024 };

static FILE *messages;
static int real_stderr;

void use_setting(const char *name, const char *value)
{
	char variable[LINE];
	snprintf(variable, sizeof(variable), "FERRULE_%s", name);
	CHECK_OK(setenv(variable, value, true));
}

void shell(const char *format, ...)
{
	char command[LINE];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(command, sizeof(command), format, arguments);
	va_end(arguments);
	if (system(command) != 0)
		FAIL("`%s` failed", command);
}

int64_t counter(pid_t pid, const char *name)
{
	char command[128];
	long count = 0;
	snprintf(command, sizeof(command), "ferrule stats %d | awk '$1 == \"%s\" { print $2 }'", pid,
		 name);
	FILE *output = MUST(popen(command, "r"));
	bool is_listed = fscanf(output, "%ld", &count) == 1;
	CHECK_OK(pclose(output));
	return is_listed ? count : 0;
}

int connect_to_first_slot(void)
{
	struct sockaddr_un slot = { AF_UNIX, "\0ferrule/127.0.0.1/slot/0" };
	size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(slot.sun_path + 1);
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	CHECK_OK(connect(fd, (struct sockaddr *)&slot, length));
	return fd;
}

static void show_messages(void)
{
	char line[LINE];
	dup2(real_stderr, STDERR_FILENO);
	rewind(messages);
	while (fgets(line, sizeof(line), messages))
		fputs(line, stderr);
}

void record_messages(void)
{
	char path[LINE];
	int file = memfd_create("stderr", MFD_CLOEXEC);
	/* Opened anew, so that reading does not move the place where stderr writes. */
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	messages = MUST(fopen(path, "re"));
	real_stderr = dup(STDERR_FILENO);
	CHECK_EQ(dup2(file, STDERR_FILENO), STDERR_FILENO);
	CHECK_OK(atexit(show_messages));
}

static bool next_message(char line[LINE])
{
	clearerr(messages);
	return fgets(line, LINE, messages);
}

int count_messages(void)
{
	char line[LINE];
	int count = 0;
	while (next_message(line))
		count++;
	return count;
}

void expect_message(const char *file, int line, const char *format, ...)
{
	char text[LINE], pattern[2 * LINE], message[LINE];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	snprintf(pattern, sizeof(pattern), "ferrule\\[%d\\]: *%s*", getpid(), text);

	for (int64_t start = now_ms(); !next_message(message); sleep_ms(1))
		if (now_ms() - start > PATIENCE_MS)
			fail(file, line, "no message says \"%s\"", text);
	if (fnmatch(pattern, message, 0) != 0)
		fail(file, line, "expected \"%s\", but the next message is %s", text, message);
}
