"""What runs around the program in each replica of every job. Standard library only, and Python 3.8 or later.

`replica.run` takes one config through the steps: stage, install, launch, sample, sync, report. `engine/bootstrap.py`
makes the config from a job's spec, and a platform's entry adds what only that platform knows. Only `command` is needed.

    command          the words to run
    env              variables to set first
    framework        "pytorch" or "tensorflow"; leave it out where the platform sets the environment
    hosts, rank      "host:port" of every replica, and this one's place among them
    processes        how many to start here (default 1)
    code             the path or URI of a zip, which is unpacked to become `code_dir`
    code_dir         the working folder, which also goes on PYTHONPATH
    inputs           name -> path or URI. What lies in an object store is downloaded.
    folders          the same for `output_dir` and `checkpoint_dir`, which are also copied back. None is temporary.
    paths            placeholder -> the path of an input that the platform has put in place
    remote           placeholder -> [URI, local path]: an input or folder whose local path the words already name
    make_folders     paths that must exist
    own_folder       the working folder is the job's alone, as it is with `code` or `code_dir`
    requirements     the lines of a requirements file, to install first
    cache            a folder that jobs share, where installed requirements are kept
    gpus             as the task gave them, to check a launcher's flags against
    owns_gpus        the GPUs in sight are this replica's to sample, even without `gpus`
    limits           `stall` and `idle` in seconds, and `deadline`. The stacks are printed as one draws near.
    no_autolog       report nothing of what training libraries log
    stop_grace       seconds that the program has to end in, once we get SIGTERM
    leaves_background  on success, what the program left running is for the platform to stop
    keep_files       patterns of files that rank 0 copies into the output, on success
    scratch          a folder for this replica's downloads and packages (default: a temporary one)
    output_files     name -> path, read on success by rank 0
    result_file      where to write {"outputs": ..., "metrics": ...} on the way out

With `folders`, placeholders such as ${inputs.data} are filled into `command` and `output_files`. Without it, the
backend has done that, and their words are taken as they are.
"""
