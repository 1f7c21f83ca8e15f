# Installs the build, moves the result, then builds and runs the C example against it.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/first)
file(RENAME ${WORK}/first ${WORK}/moved)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${WORK}/example -G ${GENERATOR}
    -DCMAKE_PREFIX_PATH=${WORK}/moved "-DCMAKE_C_FLAGS=-Wall -Wextra -pedantic -Werror")
run(${CMAKE_COMMAND} --build ${WORK}/example)
run(${CMAKE_COMMAND} -E env --modify PATH=path_list_prepend:${WORK}/moved/bin
    ${WORK}/example/attention)
