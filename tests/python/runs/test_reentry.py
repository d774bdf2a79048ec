from support import run_python


def test_the_core_can_be_called_from_a_slow_restore(folder):
    """The core takes the GIL now and then to look for Ctrl-C, and here it already has it."""
    code = """
        import faulthandler, sys, time
        import numpy as np
        import waypost

        faulthandler.dump_traceback_later(60, exit=True)
        store = waypost.SharedStore()
        store["weights"] = np.ones(100_000)

        class Slow:
            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                time.sleep(0.1)
                print(store["weights"].sum())

        with waypost.Run(sys.argv[1]) as run:
            run.track(slow=Slow())
            run.save(1).wait()
            run.resume()
    """
    assert run_python(code, folder).stdout == "100000.0\n"
