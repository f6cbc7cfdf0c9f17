// Marks for profiles: events in the kernels' stream, kept for the next profile.
#include <vector>

#include "backend.cuh"

static std::vector<cudaEvent_t> marks;

int cuda_record_event(int64_t number) {
    for (cudaEvent_t event; int64_t(marks.size()) <= number; marks.push_back(event))
        if (check(cudaEventCreate(&event), "creating an event") < 0)
            return -1;
    return check(cudaEventRecord(marks[number], stream), "a profile");
}

int cuda_event_time(int64_t number, double *seconds) {
    float milliseconds = 0;
    const cudaError_t status = cudaEventElapsedTime(&milliseconds, marks[0], marks[number]);
    *seconds = 1e-3 * milliseconds;
    return check(status, "a profile");
}
