//go:build linux

// Package proctest runs child processes for tests: stock programs, and named roles of the
// running test binary, so that a test can have a peer in another process that it may stop or kill.
//
//	var echo = proctest.Register("echo", func(args []string) error { ... })
//
//	func TestMain(m *testing.M) { proctest.Main(m) }
//
//	func TestEcho(t *testing.T) {
//		p := proctest.Start(t, echo.Cmd("tcp"))
//		addr := p.Line()
//		...
//	}
//
// Every process is killed and reaped, with its process group, when its test ends.
package proctest

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	roleEnv = "RINGLANE_ROLE"
	// emulatorEnv names the program, such as qemu-aarch64, that the test binary runs under.
	emulatorEnv = "RINGLANE_EMULATOR"
	strictEnv   = "RINGLANE_STRICT"
)

// Cmd describes a process to start. Its methods return changed copies.
type Cmd struct {
	Args []string // the program, then its arguments
	Env  []string // KEY=value pairs added to the environment
	Dir  string   // empty means the current directory
}

// Command describes a run of a program.
func Command(name string, args ...string) Cmd {
	return Cmd{Args: append([]string{name}, args...)}
}

// Shell describes a run of a bash script that stops at its first failure.
func Shell(script string) Cmd { return Command("bash", "-ec", script) }

// Under puts a wrapper, such as prlimit, taskset or unshare, in front of the command.
func (c Cmd) Under(wrapper ...string) Cmd {
	c.Args = slices.Concat(wrapper, c.Args)
	return c
}

// WithEnv adds KEY=value pairs to the command's environment.
func (c Cmd) WithEnv(pairs ...string) Cmd {
	c.Env = slices.Concat(c.Env, pairs)
	return c
}

// AsNobody runs the command as user and group 65534, which takes root. Apply it before Under.
func (c Cmd) AsNobody() Cmd {
	const drop = "setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig=keep"
	if self, _ := os.Executable(); c.Args[0] == self {
		// go test keeps its binary in a private directory, so open it before dropping root.
		return c.Under("sh", "-c", `exec 3<"$0" && exec `+drop+` /proc/self/fd/3 "$@"`)
	}
	return c.Under(strings.Fields(drop)...)
}

// String returns the command line, led by the role's name if it has one.
func (c Cmd) String() string {
	line := strings.Join(c.Args, " ")
	for _, pair := range c.Env {
		if role, ok := strings.CutPrefix(pair, roleEnv+"="); ok {
			return "role " + role + " (" + line + ")"
		}
	}
	return line
}

// Role is a function of the test binary that can run as a process of its own.
type Role string

var roles = map[Role]func(args []string) error{}

// Register declares a role. Call it from a package-level variable or from init. The role's
// process exits when main returns: with status 0, or with 1 after printing the error.
func Register(name string, main func(args []string) error) Role {
	if roles[Role(name)] != nil {
		panic("proctest: role " + name + " is registered twice")
	}
	roles[Role(name)] = main
	return Role(name)
}

// Cmd describes a run of the role.
func (r Role) Cmd(args ...string) Cmd {
	if !dispatched {
		panic("proctest: roles need func TestMain(m *testing.M) { proctest.Main(m) }")
	}
	self, err := os.Executable()
	if err != nil {
		self = os.Args[0]
	}
	// The race detector otherwise sleeps for a second at exit.
	env := []string{roleEnv + "=" + string(r), "GORACE=atexit_sleep_ms=0 " + os.Getenv("GORACE")}
	return Command(self, args...).WithEnv(env...).Under(strings.Fields(os.Getenv(emulatorEnv))...)
}

var dispatched bool

// Dispatch runs the role that this process was started for and exits, or returns if there is
// none. It is for a TestMain that has other work to do; call it first.
func Dispatch() {
	dispatched = true
	name := os.Getenv(roleEnv)
	if name == "" {
		return
	}
	_ = os.Unsetenv(roleEnv)
	err := fmt.Errorf("not registered in %s", os.Args[0])
	if main := roles[Role(name)]; main != nil {
		err = main(os.Args[1:])
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "role %s: %v\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Main is a whole TestMain: it runs this process's role, or else the tests.
func Main(m *testing.M) {
	Dispatch()
	os.Exit(m.Run())
}

// NeedTool returns the path of a program, or calls Missing if it is not installed.
func NeedTool(t testing.TB, program, debianPackage string) string {
	t.Helper()
	for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} {
		if path, err := exec.LookPath(dir + program); err == nil {
			return path
		}
	}
	Missing(t, program, debianPackage)
	return ""
}

// Missing skips the test for lack of something that a Debian package provides. Under
// scripts/test, which installs every such package, it fails the test instead.
func Missing(t testing.TB, what, debianPackage string) {
	t.Helper()
	msg := fmt.Sprintf("%s is missing; enable this test with: apt-get install %s", what, debianPackage)
	if os.Getenv(strictEnv) != "" {
		t.Fatal(msg)
	}
	t.Skip(msg)
}
