//go:build linux

package outside

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const version = "v0.1.0"

// publish commits the working tree to a new repository, and returns the
// environment in which the go command finds the module there. Its dependencies
// come from this machine's module cache, so nothing uses the network.
func publish(t *testing.T) []string {
	proctest.NeedTool(t, "git", "git")
	run(t, root, nil, "go", "mod", "download")
	repository := t.TempDir()
	config := write(t, filepath.Join(t.TempDir(), "gitconfig"),
		"[user]\nname = Test\nemail = test@example.test\n[url \"file://"+repository+"\"]\ninsteadOf = https://"+module+"\n")
	env := []string{"GIT_CONFIG_GLOBAL=" + config, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file"}
	run(t, repository, env, "git", "init", "--quiet", "--bare")
	for _, command := range [][]string{{"add", "--all"}, {"commit", "--quiet", "--message=Release"}, {"tag", version}} {
		run(t, root, env, append([]string{"git", "--git-dir=" + repository, "--work-tree=."}, command...)...)
	}
	return append(env, "GOPRIVATE="+module, "GONOPROXY="+module, "GOSUMDB=off", "GOWORK=off", "CGO_ENABLED=0", "GOFLAGS=-modcacherw",
		"GOPROXY=file://"+run(t, root, nil, "go", "env", "GOMODCACHE")+"/cache/download", "GOMODCACHE="+t.TempDir())
}

func TestFetchedModule(t *testing.T) {
	labtest.NeedLong(t)
	env, dir, bin := publish(t), t.TempDir(), t.TempDir()
	run(t, dir, env, "go", "mod", "init", "example.test/user")
	run(t, dir, env, "go", "get", module+"/transport@"+version, module+"/message@"+version, module+"/pubsub@"+version)

	t.Run("README", func(t *testing.T) {
		readme, err := os.ReadFile(filepath.Join(root, "README.md"))
		example := regexp.MustCompile("(?s)```go\n(.*?)```").FindStringSubmatch(string(readme))
		if example == nil {
			t.Fatalf("the README has no Go example: %v", err)
		}
		write(t, filepath.Join(dir, "main.go"), example[1])
		program := filepath.Join(bin, "example")
		run(t, dir, env, "go", "build", "-o", program, ".")
		wantStatic(t, program)
		if output := run(t, dir, nil, program); !strings.Contains(output, "shm") {
			t.Errorf("the example printed %q, which does not name the shm link", output)
		}
	})

	t.Run("install", func(t *testing.T) {
		run(t, bin, append(slices.Clip(env), "GOBIN="+bin), "go", "install", module+"/bench@"+version, module+"/cmd/doctor@"+version)
		for program, args := range map[string][]string{
			"bench":  {"-q", "-links=shm", "-tests=latency", "-time=10ms", "-rounds=1"},
			"doctor": nil,
		} {
			path := filepath.Join(bin, program)
			wantStatic(t, path)
			p := proctest.Start(t, proctest.Command(path, args...))
			// The doctor's exit status depends on this host.
			if err := p.Wait(); !strings.Contains(p.Stdout(), "shm") || err != nil && program != "doctor" {
				t.Errorf("%s does not report on shm: %v", program, err)
			}
		}
	})

	for _, target := range []string{"darwin/arm64", "windows/amd64", "linux/arm64"} {
		t.Run(target, func(t *testing.T) {
			system, arch, _ := strings.Cut(target, "/")
			run(t, dir, append(slices.Clip(env), "GOOS="+system, "GOARCH="+arch), "go", "build", module+"/transport", module+"/message", module+"/pubsub")
		})
	}
}

func wantStatic(t *testing.T, path string) {
	t.Helper()
	program := must(elf.Open(path))
	defer program.Close()
	if libraries := must(program.ImportedLibraries()); len(libraries) > 0 {
		t.Errorf("%s needs %v", filepath.Base(path), libraries)
	}
}
