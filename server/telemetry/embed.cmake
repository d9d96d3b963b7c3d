# cmake -DFOLDER=... -DOUTPUT=... -P embed.cmake defines PageFile over the text files in FOLDER.

file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*)
set(code "#include \"server/telemetry/page_files.h\"\n\n")
string(APPEND code
       "std::optional<std::string_view> stepwell::server::PageFile(std::string_view name) {\n")
foreach(name ${names})
  file(READ ${FOLDER}/${name} text)
  string(APPEND code "  if (name == \"${name}\") return R\"embedded(${text})embedded\";\n")
endforeach()
file(WRITE ${OUTPUT} "${code}  return std::nullopt;\n}\n")
