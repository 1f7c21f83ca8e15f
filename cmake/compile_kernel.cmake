# Compiles STEM.cu to STEM.fatbin, and fails on the faults that ptxas merely mentions: a serialised
# wgmma or ignored register budget (notices C75xx), and in a HOT kernel any use of local memory.

execute_process(
  COMMAND ${NVCC} ${FLAGS} -MD -MF ${STEM}.d -o ${STEM}.fatbin ${STEM}.cu
  RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
file(WRITE ${STEM}.log "${log}")

if(NOT status EQUAL 0)
  set(fault "does not compile")
elseif(log MATCHES "\\(C75[0-9][0-9]\\)")
  set(fault "has a serialised wgmma or an ignored register budget")
elseif(HOT AND log MATCHES "[1-9][0-9]* bytes (stack frame|spill)")
  set(fault "spills registers")
endif()
if(fault)
  file(REMOVE ${STEM}.fatbin)
  message(NOTICE "${log}")
  message(FATAL_ERROR "${STEM}.cu ${fault}")
endif()
