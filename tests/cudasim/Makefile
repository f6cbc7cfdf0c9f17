# Builds the CUDA backend for the simulator, as build/sim/cuda.so. `make sim` runs this from the top folder.
SIM := tests/cudasim
FLAGS := -std=c++17 -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP -I. -I$(SIM)/include
FLAGS += -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi -Wno-missing-field-initializers $(CXXFLAGS)
CHECKS := -fsanitize=alignment,bounds -fno-sanitize-recover=all -ftrivial-auto-var-init=pattern
OBJECTS := $(patsubst %,build/sim/%.o,$(wildcard kernels/cuda/*.cu kernels/cuda/*/*.cu $(SIM)/*.cc))
NCCL_OBJECTS := $(patsubst %,build/sim/%.o,$(wildcard $(SIM)/nccl/*.cc))

all: build/sim/cuda.so build/sim/nccl.so

build/sim/cuda.so: $(OBJECTS)
	$(CXX) -shared $(CHECKS) $(CXXFLAGS) $^ -ldl -Wl,-soname,cuda.so,-rpath,'$$ORIGIN' -o $@.new
	mv $@.new $@

build/sim/nccl.so: $(NCCL_OBJECTS) | build/sim/cuda.so
	$(CXX) -shared -pthread $(CXXFLAGS) $^ -Lbuild/sim -l:cuda.so -Wl,-rpath,'$$ORIGIN' -o $@.new
	mv $@.new $@

$(NCCL_OBJECTS): FLAGS += -fvisibility=default
build/sim/kernels/cuda/nccl/%.o: FLAGS += -DNCCL_LIBRARY='"nccl.so"'

build/sim/%.cu.o: %.cu $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 $(CHECKS) -x c++ -c $< -o $@

build/sim/%.cc.o: %.cc $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O3 -c $< -o $@

-include $(OBJECTS:.o=.d) $(NCCL_OBJECTS:.o=.d)

build/sim/memory_bound build/sim/gemms: build/sim/%: build/sim/benchmarks/%.cu.o $(OBJECTS)
	$(CXX) $(CHECKS) $(CXXFLAGS) $^ -ldl -o $@

-include $(wildcard build/sim/benchmarks/*.d)
