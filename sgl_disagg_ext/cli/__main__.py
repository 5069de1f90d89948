from sgl_disagg_ext.cli.main import main

main()
