/* In libFuzzer's place: runs each file of a corpus, and then seeded mutations of them. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

enum { MAX_INPUT_BYTES = 4096, MAX_EDITS = 6, MAX_RUN_BYTES = 24 };

struct sample {
    uint8_t bytes[MAX_INPUT_BYTES];
    size_t size;
};

static size_t below(size_t limit)
{
    static unsigned short seed[3] = {1, 2, 3};
    return (size_t)nrand48(seed) % limit;
}

static void load(const char *path, struct sample *out)
{
    FILE *file = fopen(path, "re");
    REQUIRE_OF(path, file);
    out->size = fread(out->bytes, 1, sizeof out->bytes, file);
    REQUIRE_OF(path, fgetc(file) == EOF);
    (void)fclose(file);
}

/* Changes a byte, or puts a run of the donor's in the place of a run of its own. */
static void edit(struct sample *sample, const struct sample *donor)
{
    if (sample->size && below(2)) {
        sample->bytes[below(sample->size)] = (uint8_t)below(256);
        return;
    }
    size_t at = below(sample->size + 1), from = below(donor->size + 1);
    size_t cut = below(min_u64(sample->size - at, MAX_RUN_BYTES) + 1);
    size_t added = below(min_u64(donor->size - from, MAX_RUN_BYTES) + 1);
    added = min_u64(added, sizeof sample->bytes - sample->size + cut);
    memmove(sample->bytes + at + added, sample->bytes + at + cut, sample->size - at - cut);
    memcpy(sample->bytes + at, donor->bytes + from, added);
    sample->size += added - cut;
}

/* The input is saved first, so that it is there however the process ends. */
static void run(const struct sample *sample, FILE *saved)
{
    REQUIRE(pwrite(fileno(saved), sample->bytes, sample->size, 0) == (ssize_t)sample->size);
    REQUIRE(ftruncate(fileno(saved), (off_t)sample->size) == 0);
    /* Of the exact size, so that ASan sees a read past the end. */
    uint8_t *bytes = malloc(max_u64(sample->size, 1));
    REQUIRE(bytes);
    LLVMFuzzerTestOneInput(memcpy(bytes, sample->bytes, sample->size), sample->size);
    free(bytes);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        (void)fprintf(stderr, "Usage: %s MUTATIONS CORPUS_FOLDER\n", argv[0]);
        return 2;
    }
    char pattern[4096], saved_path[4096];
    glob_t files;
    (void)snprintf(pattern, sizeof pattern, "%s/*", argv[2]);
    (void)snprintf(saved_path, sizeof saved_path, "%s.input", argv[0]);
    REQUIRE_OF(pattern, glob(pattern, 0, NULL, &files) == 0);
    struct sample *corpus = calloc(files.gl_pathc, sizeof *corpus);
    FILE *saved = fopen(saved_path, "we");
    REQUIRE(corpus && saved);
    (void)fprintf(stderr, "If this fails, the input is in %s\n", saved_path);

    for (size_t i = 0; i < files.gl_pathc; i++) {
        load(files.gl_pathv[i], &corpus[i]);
        run(&corpus[i], saved);
    }
    for (unsigned long left = strtoul(argv[1], NULL, 10); left > 0; left--) {
        struct sample sample = corpus[below(files.gl_pathc)];
        for (size_t edits = below(MAX_EDITS) + 1; edits > 0; edits--)
            edit(&sample, &corpus[below(files.gl_pathc)]);
        run(&sample, saved);
    }
    (void)fclose(saved);
    unlink(saved_path);
    free(corpus);
    globfree(&files);
    return 0;
}
