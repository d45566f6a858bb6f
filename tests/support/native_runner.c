/* Calls an exported model on files: WORKSPACE_SKEW WEIGHTS SIZE... ARRAY...
 *
 * Each file is mapped so that it ends just before a page that cannot be touched, and so is the workspace.
 * What must not be written is mapped read-only. The build defines how many sizes there are, and the arguments.
 */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

enum { PAGE = 4096, MOST = 256 };

static char *fenced(size_t bytes) {
    size_t whole = (bytes + PAGE - 1) / PAGE * PAGE;
    char *start = mmap(NULL, whole + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || (whole && mprotect(start + PAGE, whole, PROT_READ | PROT_WRITE))) abort();
    return start + PAGE + whole - bytes;
}

/* A file whose name ends in ".in" is read-only. */
static int is_written(const char *path) { return strcmp(strrchr(path, '.'), ".in") != 0; }

static void *load(const char *path, size_t *bytes) {
    struct stat status;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status)) abort();
    char *data = fenced(*bytes = (size_t)status.st_size);
    if ((*bytes && read(file, data, *bytes) != status.st_size) || close(file)) abort();
    size_t lead = (uintptr_t)data % PAGE;
    if (*bytes && !is_written(path) && mprotect(data - lead, lead + *bytes, PROT_READ)) abort();
    return data;
}

static void save(const char *path, const void *data, size_t bytes) {
    if (!is_written(path)) return;
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) abort();
}

int main(int count, char **words) {
    int64_t sizes[MOST];
    void *arrays[MOST];
    size_t bytes[MOST], weight_bytes;
    char **paths = words + 3 + SIZE_COUNT;
    int array_count = count - 3 - SIZE_COUNT;
    void *weights = load(words[2], &weight_bytes);
    if (weight_bytes != MODEL_WEIGHTS_SIZE) abort();
    for (int n = 0; n < SIZE_COUNT; n++) sizes[n] = atoll(words[3 + n]);
    for (int n = 0; n < array_count; n++) arrays[n] = load(paths[n], &bytes[n]);
    (void)sizes;

    size_t needed = model_workspace_size(SIZES), skew = (size_t)atoi(words[1]);
    char *workspace = fenced(needed + skew);
    memset(workspace, 0xFF, needed + skew);
    int status = model_run(ARGUMENTS);
    for (size_t n = needed; n < needed + skew; n++)
        if (workspace[n] != (char)0xFF) abort();

    save(words[2], weights, weight_bytes);
    for (int n = 0; n < array_count; n++) save(paths[n], arrays[n], bytes[n]);
    printf("%d %zu %s", status, needed, model_status_message(status));
    return 0;
}
