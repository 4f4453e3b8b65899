# Football's build spends its time on debug info, and on parsing Boost again for each source.
# Without either it plays the same games. A unity build is quick too, but plays other ones.
function(shorten_build)
    get_directory_property(targets BUILDSYSTEM_TARGETS)
    set_target_properties(${targets} PROPERTIES COMPILE_OPTIONS -g0)
    set(headers <boost/thread/condition.hpp> <boost/signals2.hpp>)
    target_precompile_headers(game PRIVATE ${headers})  # It has definitions of its own.
    target_precompile_headers(baselib PRIVATE ${headers})
    list(REMOVE_ITEM targets game baselib)
    foreach(target ${targets})
        target_precompile_headers(${target} REUSE_FROM baselib)
    endforeach()
endfunction()

# CMake reads this file again for each of its probes.
get_property(is_probe GLOBAL PROPERTY IN_TRY_COMPILE)
if(NOT is_probe)
    include_guard()
    cmake_language(DEFER CALL shorten_build)
endif()
