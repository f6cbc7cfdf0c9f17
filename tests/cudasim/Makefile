# Builds the CUDA back end for the simulator, as build/sim/cuda.so. `make sim` runs this from the top folder.
SIM := tests/cudasim
FLAGS := -std=c++17 -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP -I. -I$(SIM)/include
FLAGS += -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi -Wno-missing-field-initializers $(CXXFLAGS)
CHECKS := -fsanitize=alignment,bounds -fno-sanitize-recover=all -ftrivial-auto-var-init=pattern
OBJECTS := $(patsubst %,build/sim/%.o,$(wildcard kernels/cuda/*.cu kernels/cuda/*/*.cu $(SIM)/*.cc))

MPI := $(shell $(or $(PYTHON),python3) -c 'import sys; print(sys.prefix)' 2>/dev/null)

# NCCL's stand-in needs the MPI of the [mpi] extra.
all: build/sim/cuda.so $(if $(wildcard $(MPI)/include/mpi.h),build/sim/nccl_over_mpi.so)

build/sim/cuda.so: $(OBJECTS)
	$(CXX) -shared $(CHECKS) $(CXXFLAGS) $^ -ldl -Wl,-soname,cuda.so,-rpath,'$$ORIGIN' -o $@.new
	mv $@.new $@

build/sim/nccl_over_mpi.so: $(SIM)/nccl/over_mpi.cc kernels/cuda/nccl/api.cuh $(SIM)/memory.h | build/sim/cuda.so
	$(CXX) $(FLAGS) -O2 -fvisibility=default -shared -isystem $(MPI)/include $< -Lbuild/sim -l:cuda.so \
		-L$(MPI)/lib -lmpi -Wl,-rpath,'$$ORIGIN:$(MPI)/lib' -o $@

build/sim/kernels/cuda/nccl/%.o: FLAGS += -DNCCL_LIBRARY='"nccl_over_mpi.so"'

build/sim/%.cu.o: %.cu $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 $(CHECKS) -x c++ -c $< -o $@

build/sim/%.cc.o: %.cc $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O3 -c $< -o $@

-include $(OBJECTS:.o=.d)

build/sim/memory_bound: build/sim/benchmarks/memory_bound.cu.o $(OBJECTS)
	$(CXX) $(CHECKS) $(CXXFLAGS) $^ -ldl -o $@

-include build/sim/benchmarks/memory_bound.cu.d
