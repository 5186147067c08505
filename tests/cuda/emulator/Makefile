# Builds $(OUT)/libcuda.so, which denforge finds through LD_LIBRARY_PATH. Sources in $(PLANTED) take the
# place of those with the same name.
KERNELS ?= ../../../kernels/cuda
OUT ?= ../../../target/tmp/emulator
PLANTED ?=
LIBRARY ?= $(OUT)/libcuda.so

# Without a fused multiply-add instruction, `fmaf` is a slow library call.
FMA := $(shell $(CXX) -march=native -dM -E -x c++ /dev/null 2>/dev/null | grep -q __FMA__ && echo -mfma)
FLAGS := -std=c++17 -O2 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -fno-math-errno \
	-fsanitize=alignment -fsanitize-undefined-trap-on-error
HEADERS := Makefile $(wildcard *.h)
SOURCES := $(filter-out $(addprefix %/,$(notdir $(PLANTED))),$(wildcard $(KERNELS)/*.cu))
OBJECTS := $(patsubst %,$(OUT)/%.o,$(notdir $(SOURCES)) blocks.cpp driver.cpp) $(PLANTED:%=%.o)
COMPILE_KERNEL = $(CXX) $(FLAGS) $(FMA) -I$(KERNELS) -include cuda_builtins.h -x c++ -c $< -o $@

$(LIBRARY): $(OBJECTS)
	$(CXX) -shared $^ -o $@

$(OUT)/%.cu.o: $(KERNELS)/%.cu $(wildcard $(KERNELS)/*.cuh) $(HEADERS) | $(OUT)
	$(COMPILE_KERNEL)

$(PLANTED:%=%.o): %.o: %
	$(COMPILE_KERNEL)

$(OUT)/%.cpp.o: %.cpp $(HEADERS) | $(OUT)
	$(CXX) $(FLAGS) -fcf-protection=none -Wall -c $< -o $@

$(OUT):
	mkdir -p $@
