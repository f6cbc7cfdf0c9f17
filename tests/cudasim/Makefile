# Builds the CUDA back end for the simulator, as build/sim/cuda.so. `make sim` runs this from the top folder.
SIM := tests/cudasim
FLAGS := -std=c++17 -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP -I. -I$(SIM)/include
FLAGS += -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi -Wno-missing-field-initializers $(CXXFLAGS)
CHECKS := -fsanitize=alignment,bounds -fno-sanitize-recover=all -ftrivial-auto-var-init=pattern
OBJECTS := $(patsubst %,build/sim/%.o,$(wildcard kernels/cuda/*.cu kernels/cuda/*/*.cu $(SIM)/*.cc))

build/sim/cuda.so: $(OBJECTS)
	$(CXX) -shared $(CHECKS) $(CXXFLAGS) $^ -ldl -o $@.new
	mv $@.new $@

build/sim/%.cu.o: %.cu $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 $(CHECKS) -x c++ -c $< -o $@

build/sim/%.cc.o: %.cc $(SIM)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O3 -c $< -o $@

-include $(OBJECTS:.o=.d)
