//! The ways in which running out of memory gets reported. Patterns are matched against squeezed text.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// Every wording has one of these among its letters and digits. Most have two, in case one is broken up.
pub const CLUES: &str = "\
    outofmem|ofmemory|toallocate|totalcapac|bypytorch|alreadyalloc|allocationondevice|allocatememory|\
    enoughmemory|memoryerror|badalloc|allocfailed|sharedmem|buserror|devshm|filetorch|killed|sigkill|\
    sigbus|oomkill|signal9|code9|code137|code7|status137|cudnnalgorithm|findanengine|invalidbuffersize|\
    outofdevicemem|outofhostmem|pagingfile|unexpectedly|maxallowed|cudaerror|cpuallocator|\
    allocationfailed|cudacalloc|memlimit|memorylimit|cudamalloc|videomemory|notallocate|insufficientmem|\
    notinitialized|outofresources|cachingallocator|ndarray2|executablebatch|memoryutilization|semlock|\
    filemapping|availableram|memoryallocationof";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wording {
    /// A caching allocator's own error, or a part of one, with figures.
    Allocator,
    /// The driver's or a library's, with none.
    Driver,
    HostAllocation,
    SharedMemory,
    /// The kernel or a scheduler says that it killed the job for its memory.
    OomKiller,
    Killed,
    BusError,
    /// Often a sign of too little room for cuDNN's workspace.
    NoAlgorithm,
    /// Another error that a full card often gives, as do other troubles.
    Symptom,
    /// Too many open files more often than too few bytes.
    NoSharedObject,
    WorkerExited,
    /// The allocator's warning before it empties its cache and tries again.
    Retry,
    /// Some library's error that speaks of a lack of memory, without saying which.
    Vague,
}

/// Where several match at one place, the first counts.
const PATTERNS: [(Wording, &[&str]); 12] = [
    (Wording::Retry, &[r"memory(?:allocation|mapping)failedwithoomondevice"]),
    (
        Wording::SharedMemory,
        &[
            r"insufficientsharedmemory|outofsharedmemory|raiseyoursharedmemory|unabletoallocatesharedmemory",
            r"killedbysignal:bus|buserrorencounteredinworker",
            r"unableto(?:writeto|resize)file</torch_|unabletommap\d+bytesfromfile</torch_[^>]{0,40}>:cannotalloc",
            r"(?:creating|extend)(?:sharedmemorysegment)?/dev/shm/nccl|nospaceleftondevice:?/dev/shm",
            r"unabletoopensharedmemoryobject<[^>]{0,60}>inread-writemode:nospace|semlock\([^:]{0,120}oserror:\[errno28",
        ],
    ),
    (
        Wording::HostAllocation,
        &[
            r"defaultcpuallocator:(?:cant|cannot|notenough)|torch:notenoughmemory|youtriedtoallocate\d",
            r"arraymemoryerror|unabletoallocate[\d.]+(?:[kmgtpe]ib|bytes)foranarray|arrowmemoryerror",
            r"std::bad_alloc|errno12\]cannotallocatememory|cannotallocatememory\((?:oserror)?12\)",
            r"pagingfileistoosmall|out_of_host_memory|host_allocation_failed",
            r"unabletommap\d+bytesfromfile<[^>]{0,300}>:cannotalloc|posix_memalign\([^)]{0,40}\)==0\.12vs0",
            r"sharedfilemapping:<[^>]{0,60}>,errorcode:<1455>|memoryallocationof\d+bytesfailed",
        ],
    ),
    (
        Wording::Allocator,
        &[
            r"(?:cuda|hip|xpu|npu|mlu|musa)outofmemory[.:,]?(?:triedtoallocate|allocationwaspreemptively)",
            r"mpsbackendoutofmemory|mpsallocated:\d|invalidbuffersize:\d|totalbytesofndarray>2",
            r"ondevice\d*wouldexceedallowedmemory",
            r"triedtoallocate(?:morethan)?[\d.,]+(?:[kmgtpe]i?b|bytes)",
            r"hasatotalcapaci?tyof\d|[kmg]ibtotalcapacity|[kmg]ibalreadyallocated|isallocatedbypytorch",
        ],
    ),
    (
        Wording::OomKiller,
        &[
            r"outofmemory:kill(?:ed)?process|oom[-_]killevent|invokedoom-killer|oom-kill:|oomkilled(?::true|[^:]|$)",
            r"task\d+:outofmemory|state:out_of_memory|exceeded(?:job|step)?memorylimit.{0,40}beingkilled|term_memlimit",
            r"killedduetothenoderunninglowonmemory|killedduetomemorypressure",
            r"crashedafterusingallavailableram|notebooktriedtoallocatemorememory",
        ],
    ),
    (
        Wording::Driver,
        &[
            r"(?:cuda|hip|xpu|npu|musa)(?:runtime|driver)?(?:error|failure)?(?:\(2\)|2)?[:=,\]]*outofmemory",
            r"cudaerrormemoryallocation|cuda_error_out_of_memory|hiperroroutofmemory|erroroutofmemory",
            r"(?:cublas|cudnn|cusparse|cusolver|hipblas)_status_alloc_failed|cufft_alloc_failed|out_of_device_memory",
            r"device_allocation_failed|failedtocudacalloc|(?:torch|cuda)\.outofmemoryerror:|outofmemoryerror:alloc",
            r"outofdevicememory|notenoughgpuvideomemory|cudaerror:2\[cudamalloc|noexecutablebatchsizefound",
            r"noavailablememoryforthecacheblocks|lessthandesiredgpumemoryutilization",
        ],
    ),
    (
        Wording::Killed,
        &[
            r"killedbysignal:killed|signal9\(sigkill\)|withsignalsigkill|signals\.sigkill:9|signal9\(killed\)",
            r"(?:exitcode|returncode|exitedwithcode|exitstatus)[:=]?(?:-9|137)(?:\D|$)|line\d+:\d+killed|task\d+:killed",
        ],
    ),
    (Wording::BusError, &[r"signal7\(sigbus\)|withsignalsigbus|exitcode:?-7(?:\D|$)|buserror\(coredumped\)"]),
    (Wording::NoAlgorithm, &[r"unabletofindavalidcudnnalgorithm|(?:find|get)wasunabletofindanengine"]),
    (
        Wording::Symptom,
        &[
            r"(?:cublas|cudnn)_status_not_initialized|(?:pi|ur_result)_error_out_of_resources",
            r"nvml_success==.{0,60}assertfailedat.{0,120}cudacachingallocator",
        ],
    ),
    (Wording::NoSharedObject, &[r"unabletoopensharedmemoryobject<"]),
    (Wording::WorkerExited, &[r"dataloaderworker\(pid\(s\)[^)]{0,80}\)exitedunexpectedly"]),
];

static EACH: LazyLock<Vec<(Wording, Regex)>> = LazyLock::new(|| {
    PATTERNS.iter().map(|(wording, forms)| (*wording, ascii(&format!("^(?:{})", forms.join("|"))))).collect()
});
static ANY: LazyLock<Regex> = LazyLock::new(|| ascii(&PATTERNS.map(|(_, forms)| forms.join("|")).join("|")));
static VAGUE: LazyLock<Regex> = LazyLock::new(|| {
    ascii(concat!(
        r"^[\w.]*memoryerror:|(?:error|exception|exhausted):.{0,100}(?:outofmemory|(?:notenough|insufficient)memory)",
        r"|(?:failedto|unableto|couldnot|cannot)allocate(?:memory|[\d.]+(?:[kmg]i?b|bytes))",
    ))
});

/// Squeezed text is ASCII, and a pattern that knows it is far smaller.
fn ascii(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
}

/// The first wording that starts at or after `from`, with its start and end.
pub fn find(squeezed: &str, from: usize) -> Option<(Wording, usize, usize)> {
    let squeezed = squeezed.as_bytes();
    let found = ANY.find_at(squeezed, from)?;
    let (wording, _) = EACH.iter().find(|(_, pattern)| pattern.is_match(&squeezed[found.start()..]))?;
    Some((*wording, found.start(), found.end()))
}

/// For a line that has no known wording.
pub fn is_vague(squeezed: &str) -> bool {
    VAGUE.is_match(squeezed.as_bytes())
}

/// Those that are too short to be told from prose unless they are a whole line.
pub fn of_whole_line(squeezed: &str) -> Option<Wording> {
    match squeezed {
        "killed" | "killed:9" => Some(Wording::Killed),
        "memoryerror" => Some(Wording::HostAllocation),
        "buserror" => Some(Wording::BusError),
        _ if squeezed.starts_with("memoryerror:") => Some(Wording::HostAllocation),
        _ if squeezed.starts_with("zsh:killed") => Some(Wording::Killed),
        _ => None,
    }
}
