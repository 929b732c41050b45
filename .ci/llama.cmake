# llama-cpp-python never loads this library, which is half of its build.
set(LLAMA_BUILD_COMMON OFF)
