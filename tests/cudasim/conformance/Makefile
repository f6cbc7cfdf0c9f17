# Builds for the simulator. Run from a build directory by run.sh, which sets ROOT and MODE.
PTX := $(ROOT)/../../kernels/cuda
HEADERS := $(wildcard $(PTX)/*.cuh $(ROOT)/conformance/*.cuh $(ROOT)/*.h $(ROOT)/include/*.h)
.SECONDARY:

COMMON := -std=c++17 -g1 -fno-strict-aliasing -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi -I$(ROOT)/include
COMMON += $(if $(filter asan,$(MODE)),-fsanitize=address)
KERNEL := -O1 -fsanitize=alignment,bounds -fno-sanitize-recover=all -ftrivial-auto-var-init=pattern -I$(PTX)
SIMULATOR := $(patsubst $(ROOT)/%.cc,%.o,$(wildcard $(ROOT)/*.cc))
%.o: $(ROOT)/%.cc $(HEADERS)
	$(CXX) $(COMMON) -O3 -c $< -o $@
%: $(ROOT)/conformance/%.cu $(SIMULATOR) $(HEADERS)
	$(CXX) $(COMMON) $(KERNEL) -x c++ $< -x none $(SIMULATOR) -o $@
