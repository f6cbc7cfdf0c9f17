// The grouped GEMMs on wgmma. The producer warpgroup loads whole panels with TMA, and gathered or ragged ones with
// cp.async. The two consumers take the block's tiles in turn, in a ping-pong schedule: one runs its main loop while the
// other runs its epilogue, which for narrow experts is as long.
#include "forms.cuh"
#include "kernels/cuda/tensor_map.cuh"

namespace experts {
namespace {

constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
static_assert(PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS == 3 * HOPPER_REGISTERS);

template <class T> struct Shared {
    static constexpr int STAGES = is_fp8<T> ? 5 : 6;
    Stage stages[STAGES];
    Staging staging[CONSUMER_WARPS];
    Pipeline<STAGES> pipeline;
};

template <class T> constexpr int shared_bytes() {
    return sizeof(Shared<T>) + (is_fp8<T> ? Shared<T>::STAGES * sizeof(Scales) : 0);
}

struct Maps {
    CUtensorMap of[2];
};

#ifdef MG_HOPPER_CODE

template <class T> DEVICE Scales &scales_of(Shared<T> &shared, unsigned iter) {
    return reinterpret_cast<Scales *>(&shared + 1)[iter % Shared<T>::STAGES];
}

// Each thread arrives at a stage's barrier when its own cp.async copies have landed, so none waits for a load.
template <class Form, class T> DEVICE void produce(const Form &form, const Maps &maps, Shared<T> &shared) {
    constexpr unsigned STAGES = Shared<T>::STAGES;
    unsigned iter = 0;
    const auto load_by_tma = [&](int side, Panel &panel, int row, int column) {
        if (threadIdx.x == 0) {
            uint64_t *arrived = &shared.pipeline.full[iter % STAGES];
            ptx::mbarrier_expect_tx(arrived, sizeof panel);
            ptx::tma_load(&panel, maps.of[side], {column, row}, arrived);
        }
    };
    for (auto tiles = form.tiles(); tiles.seek(); tiles.index += gridDim.x) {
        Loader<Form> loader(form, form.work(tiles.tile()));
#pragma unroll 1
        for (int step = 0; step < loader.work.steps; step++, iter++) {
            shared.pipeline.producer_acquire(iter);
            loader.load(shared.stages[iter % STAGES], scales_of(shared, iter), step, load_by_tma);
            ptx::cp_async_arrive(&shared.pipeline.full[iter % STAGES]);
        }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
}

template <Major MAJOR> DEVICE uint64_t descriptor(const Panel &panel, int k_bytes) {
    return ptx::advance_descriptor(ptx::smem_descriptor(&panel, ptx::Swizzle::B128, sizeof panel, 1024),
                                   MAJOR == Major::K ? k_bytes : k_bytes / 2 * LINE_BYTES);
}

template <class Form> DEVICE void start_half(Sums &sums, const Stage &stage, int half, bool accumulate) {
#pragma unroll
    for (int k = 0; k < LINE_BYTES; k += 32)
        ptx::wgmma_ss<typename Form::Input, Form::A_MAJOR, Form::B_MAJOR>(
            sums, descriptor<Form::A_MAJOR>(stage.panels[0][half], k), descriptor<Form::B_MAJOR>(stage.panels[1][0], k),
            accumulate || k);
}

// Runs iterations [first, end). In 16 bits the last one is still in flight when this returns. FP8's tensor cores sum in
// less than fp32, so each step's products are added outside them, where the scales apply too.
template <class Form, class T> DEVICE void main_loop(Sums (&sums)[2], Shared<T> &shared, unsigned first, unsigned end) {
#pragma unroll 1
    for (unsigned iter = first; iter != end; iter++) {
        const Stage &stage = shared.stages[iter % Shared<T>::STAGES];
        shared.pipeline.consumer_wait(iter);
        ptx::fence_proxy_async(); // for what cp.async wrote
        if constexpr (is_fp8<T>) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Sums products;
                ptx::wgmma_fence(products);
                start_half<Form>(products, stage, half, false);
                ptx::wgmma_commit();
                ptx::wgmma_wait<0>(products);
                add_scaled<Form::SCALES_EACH_COLUMN>(sums[half], products, scales_of(shared, iter), half);
            }
            shared.pipeline.consumer_release(iter);
        } else {
            ptx::wgmma_fence(sums);
            start_half<Form>(sums[0], stage, 0, true);
            start_half<Form>(sums[1], stage, 1, true);
            ptx::wgmma_commit();
            ptx::wgmma_wait<1>();
            if (iter != first)
                shared.pipeline.consumer_release(iter - 1);
        }
    }
}

// A consumer waits at named barrier 1 + its number until the other has seen all its own stages. That also keeps it from
// mistaking an earlier phase of a stage's mbarrier for its own.
template <class Form, class T> DEVICE void consume(const Form &form, Shared<T> &shared, int consumer) {
    auto tiles = form.tiles();
    unsigned end = 0;
    for (int number = 0, more = tiles.seek(); more; number++) {
        const Tile tile = tiles.tile();
        const unsigned first = end;
        end += form.steps(tile);
        tiles.index += gridDim.x;
        more = tiles.seek();
        if (number % 2 != consumer)
            continue;
        Sums sums[2] = {};
        if (number)
            ptx::barrier_sync(1 + consumer, CONSUMERS);
        main_loop<Form>(sums, shared, first, end);
        if (more)
            ptx::barrier_arrive(2 - consumer, CONSUMERS);
        if constexpr (!is_fp8<T>) {
            ptx::wgmma_wait<0>(sums);
            if (end != first)
                shared.pipeline.consumer_release(end - 1);
        }
        form.finish(tile, sums, shared.staging[(threadIdx.x - WARPGROUP) / WARP]);
    }
}

#endif

template <class Form>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_gemm(const __grid_constant__ Form form, const __grid_constant__ Maps maps) {
#ifdef MG_HOPPER_CODE
    auto &shared = *ptx::dynamic_smem<Shared<typename Form::Input>>();
    if (threadIdx.x == 0) {
        shared.pipeline.init(WARPGROUP / WARP, WARPGROUP);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    if (const int group = warp_number() / (WARPGROUP / WARP); group == 0) {
        ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
        produce(form, maps, shared);
    } else {
        ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(form, shared, group - 1);
    }
#endif
}

template <class Form> int run(const Form &form, int max_blocks) {
    using T = typename Form::Input;
    Maps maps = {};
    for (int side = 0; side < 2; side++) {
        const Operand &x = form.operands[side];
        if (x.gathers || x.rows < PANEL || x.cols < LINE<T>) // it has no whole panel
            continue;
        if (const CUresult status = ptx::encode_tensor_map(&maps.of[side], static_cast<const T *>(x.data),
                                                           {uint64_t(x.cols), uint64_t(x.rows)}, {uint64_t(x.cols)},
                                                           {LINE<T>, PANEL}, ptx::Swizzle::B128)) {
            core->fail(MG_EDEVICE, "experts: the driver refused a tensor map (%d)", status);
            return LAUNCH_REJECTED;
        }
    }
    const int blocks = int(mg_min(grid_size(form.most_tiles(), 1), max_blocks));
    return launch_hopper("Hopper grouped GEMM", hopper_gemm<Form>, blocks, shared_bytes<T>(), form, maps);
}

} // namespace

int run_hopper(const mg_grouped_gemm_args &g, int max_blocks) {
    return with_form(g, [&](const auto &form) { return run(form, max_blocks); });
}
int run_hopper(const mg_grouped_wgrad_args &g, int max_blocks) {
    return with_form(g, [&](const auto &form) { return run(form, max_blocks); });
}

} // namespace experts
